"""Starting a program that outlives a killed gateway, to clean up after it."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from sandbox.in_box import SYSTEM_PATH

# A service manager may signal every process of the gateway's, and there is work to do after that.
# The fork is so that whoever kills the gateway's descendants leaves it be.
_DETACH = """\
import os, signal, sys
for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
    signal.signal(number, signal.SIG_IGN)
del sys.argv[0]
with open(sys.argv[0], "rb") as script:
    code = compile(script.read(), script.name, "exec")
if os.fork() == 0:
    exec(code)
"""


def start_detached(
    script: Path, argument: Path, prefix: Sequence[str], pass_fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Run a Python script, with pipes for its stdin and stdout. This blocks.

    Args:
        prefix: What gives it rights over the files that boxes write.
    """
    process = subprocess.Popen(
        [*prefix, sys.executable, "-I", "-S", "-c", _DETACH, script, argument],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=pass_fds,
        cwd="/",
        env={"PATH": SYSTEM_PATH},
        start_new_session=True,
    )
    process.wait()  # it carries on in a child
    return process
