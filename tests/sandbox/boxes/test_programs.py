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
}


@pytest.mark.parametrize("need", SCRIPTS)
def test_a_program_answers_as_on_the_host(client, need):
    program, package, script = SCRIPTS[need]
    needs.program(program, package)
    env = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}
    assert client.sh(script) == subprocess.check_output(script, shell=True, env=env, text=True)
