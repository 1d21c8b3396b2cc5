"""A local box is shown enough of /etc and /var for the host's programs to work as they do there."""

import subprocess

import pytest

from sandbox.in_box import SYSTEM_PATH
from tests.rigs import needs

#: For each need: a program, its Debian package, and a script whose output depends on that need.
SCRIPTS = {
    "alternatives": ("awk", "mawk", "awk 'BEGIN { print 42 }'"),
    "fonts": ("fc-match", "fontconfig", "fc-match sans; fc-match monospace; fc-match emoji"),
    "certificates": (
        "python3",
        "python3",
        "python3 -Ic 'import ssl; print(ssl.create_default_context().cert_store_stats())'",
    ),
    "services": ("getent", "libc-bin", "getent services https; getent protocols tcp"),
    "maven": ("mvn", "maven", "mvn -B -v | grep -o 'Maven.*'"),
    "processors": ("lscpu", "util-linux", "lscpu --parse=cpu,core"),
    "root's name": ("getent", "libc-bin", "id -u root; getent group 0 | cut -d: -f1"),
}


@pytest.mark.parametrize("need", SCRIPTS)
def test_a_program_answers_as_on_the_host(client, need):
    program, package, script = SCRIPTS[need]
    needs.program(program, package)
    env = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}
    assert client.sh(script) == subprocess.check_output(script, shell=True, env=env, text=True)


def test_git_commits_as_the_agent_until_it_is_given_a_name(client):
    commit = "git commit -qm tide --allow-empty && git log -1 --format='%an <%ae>'"
    assert client.sh(f"git init -q && {commit}") == "agent <agent@localhost>\n"
    client.sh("git config --global user.name a && git config --global user.email a@example.com")
    assert client.sh(commit) == "a <a@example.com>\n"


def test_a_server_finds_the_standard_directories_and_may_use_a_low_port(client):
    needs.program("nginx", "nginx-light")
    server = "server { listen 80; root /workspace; }"
    client.sh(
        "cat > nginx.conf", stdin=f"events {{}} http {{ include /etc/nginx/mime.types; {server} }}"
    )
    client.sh("touch a.css && flock /var/lock/a true && nginx -c $PWD/nginx.conf")
    assert client.sh("curl -sw %{content_type} localhost/a.css") == "text/css"
    assert client.sh("ls /var/run/*.pid") == "/var/run/nginx.pid\n"
