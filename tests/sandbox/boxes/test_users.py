"""Sessions that act as one of an image's users."""

import pytest

from tests.harness import run_gateway, towline, wait_for
from tests.rigs import rootfs

CONFIG = {"resources": {"bash": {}, "file": {}, "code": {}}}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gateway")
    imported = towline(directory, "image", "import", rootfs.tarball(), "debian")
    assert imported.returncode == 0, imported.stderr
    with run_gateway(directory, CONFIG) as running:
        yield running


@pytest.fixture
def client(gateway):
    with gateway.connect("image=debian&user=www-data&cwd=/testbed") as connected:
        yield connected


def run_as(client, user, script, **params):
    result = client.call("bash:exec", argv=["sh", "-c", script], user=user, **params)
    return result["stdout"] + result["stderr"]


def test_every_tool_acts_as_the_user(client):
    assert client.sh("id; echo $USER $HOME; touch by-shell ~/mine") == (
        "uid=33(www-data) gid=33(www-data) groups=33(www-data)\nwww-data /home/agent\n"
    )
    client.call("file:write", path="new/by-write", content="a")
    client.call("file:edit", path="new/by-write", old="a", new="b")
    client.call("code:run", code="open('by-code', 'w').close()")
    job = client.call("bash:start", command="touch by-job; echo >$(tty) done", pty=True)["job"]
    client.call("bash:read", job=job, pattern="done")
    run_as(client, None, "touch by-exec")
    assert client.sh("find . -printf '%u:%g\\n'") == "www-data:www-data\n" * 7


def test_what_is_roots_is_closed_to_every_tool(client):
    run_as(
        client, "root", "umask 77; echo answer > /key; echo text > /etc/note; chmod 644 /etc/note"
    )
    assert "denied" in client.bash("cat /key")["stderr"]
    for tool in "file:read", "file:download":
        assert "denied" in client.error(tool, path="/key").message
    assert "denied" in client.error("file:write", path="/etc/new", content="").message
    assert (
        "another user"
        in client.error("file:edit", path="/etc/note", old="t", new="", replace_all=True).message
    )
    status = client.sh("grep -E '^(Uid|CapPrm|CapAmb)' /proc/self/status").split()
    assert status == ["Uid:", *["33"] * 4, "CapPrm:", "0" * 16, "CapAmb:", "0" * 16]
    assert client.bash("ls /proc/1/fd/")["exit_code"]


def test_exec_is_any_user_and_runs_nothing_that_the_sessions_user_installed(client):
    client.sh("mkdir -p ~/.local/bin; ln -s /bin/false ~/.local/bin/id")
    assert run_as(client, "root", "id -un; echo $HOME") == "root\n/root\n"
    assert run_as(client, "nobody:www-data", "id -un; id -Gn >/dev/stderr") == "nobody\nwww-data\n"
    assert run_as(client, "4321", "id -u") == "4321\n"
    run_as(client, "root", "sleep 906 & sleep 907", timeout=0.5)
    wait_for(lambda: run_as(client, "root", "pgrep sleep") == "")


def test_a_root_session_runs_a_program_as_another_and_keeps_its_shell(gateway):
    with gateway.connect("image=debian") as client:
        assert run_as(client, "www-data", "id -un") == "www-data\n"
        assert client.sh("id -un") == "root\n"


def test_the_users_shell_keeps_its_state_through_timeouts_and_exits(client):
    client.sh("cd /tmp; kept=1; export shared=2; sleep 908 &")
    ended = client.bash("sleep 60", timeout=0.2)
    assert (ended["timed_out"], ended["restarted"]) == (True, False)
    for round in range(2):
        assert client.bash(f"round={round}; exit 3")["restarted"]
    assert (
        client.sh("cat; echo $PWD $kept $round; pgrep -c sleep", stdin="in ") == "in /tmp 1 1\n1\n"
    )
    assert client.call("code:run", code="import os; os.environ['shared']")["value"] == "'2'"
    client.bash("kill -9 -1")
    client.bash("true")
    assert client.sh("echo $PWD") == "/tmp\n"


def test_no_process_of_the_users_has_the_remains_of_what_root_ran(client):
    run_as(client, "root", "umask 77; cat > /key", stdin="the-hidden-answer " * 100)
    client.sh("true")
    search = """
import glob, re
for process in glob.glob("/proc/[0-9]*"):
    try:
        memory, regions = open(f"{process}/mem", "rb", 0), open(f"{process}/maps").read()
    except OSError:
        continue
    for start, end in re.findall(r"^(\\w+)-(\\w+) rw", regions, re.M):
        memory.seek(int(start, 16))
        print(bool(re.search(b"the-hidden-[a]nswer", memory.read(int(end, 16) - int(start, 16)))))
"""
    assert set(client.sh("python3", stdin=search).split()) == {"False"}


def test_the_commands_take_an_image_and_a_user(gateway):
    options = ["--url", gateway.url, "--image", "debian", "--user", "www-data"]
    done = towline(gateway.directory, "call", *options, "bash:run", "command=id -un")
    assert "www-data" in done.stdout, done


def test_a_restored_session_is_still_the_user(client):
    client.sh("kept=1; touch mine")
    saved = client.call("session:checkpoint")["checkpoint"]
    client.call("session:restore", checkpoint=saved)
    assert (
        client.sh("echo $kept $PWD; id -un; stat -c %U mine") == "1 /testbed\nwww-data\nwww-data\n"
    )
