"""Starts a box on this machine, and ends it when the gateway has closed the link or gone silent.

sshd may take hours to notice a dead link, and the supervisor can't tell one from an idle session.
So the gateway's bytes come through here, in frames of a 4-byte length and a body, and an empty
frame is a heartbeat. The supervisor's own bytes go straight to sshd.

The first frame asks about this machine, and is answered by a line after GREETING. The second says
what to run. All the others are for the supervisor.
"""

from __future__ import annotations

import base64
import contextlib
import glob
import json
import os
import pwd
import re
import shutil
import signal
import subprocess
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

GREETING = b"\0towline-keeper\0"

_ENDINGS = (signal.SIGALRM, signal.SIGCHLD, signal.SIGHUP)


def main(silence_timeout: float) -> None:
    for number in _ENDINGS:
        signal.signal(number, _leave)
    signal.signal(signal.SIGTERM, lambda *_: None)  # an agent's `pkill python` is not meant for us
    frames = _frames(silence_timeout)
    answer = _survey(**json.loads(next(frames)))
    sys.stdout.buffer.write(GREETING + json.dumps(answer).encode() + b"\n")
    sys.stdout.buffer.flush()
    _keep(frames, **json.loads(next(frames)))


def _leave(*_: object) -> None:
    _hold_signals()
    sys.exit()


def _hold_signals() -> None:
    for number in _ENDINGS:
        signal.signal(number, lambda *_: None)


def _frames(silence_timeout: float) -> Iterator[bytes]:
    while True:
        signal.setitimer(signal.ITIMER_REAL, silence_timeout)
        header = sys.stdin.buffer.read(4)
        if len(header) < 4:
            sys.exit()
        yield sys.stdin.buffer.read(int.from_bytes(header, "big"))


def _survey(patterns: list[str], programs: list[str]) -> dict[str, Any]:
    paths = [path for pattern in patterns for path in glob.glob(pattern) if os.path.exists(path)]
    return {
        "paths": paths,
        "links": {path: os.readlink(path) for path in paths if os.path.islink(path)},
        "programs": {name: shutil.which(name) for name in programs},
        "kernel": [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]],
        "machine": os.uname().machine,
        "memory_mb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024**2,
        "temporary": os.environ.get("TMPDIR") or "/tmp",
    }


def _keep(
    frames: Iterator[bytes],
    argv: list[str],
    env: dict[str, str] | None,
    instead_of_root: str | None,
    scratch: str | None,
    seccomp: str | None,
) -> None:
    if instead_of_root and os.geteuid() == 0:
        _become(instead_of_root)
    if env is None:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SSH_")}
    inherited = []
    if seccomp:
        inherited.append(_readable(base64.b64decode(seccomp)))
        argv = [argv[0], "--seccomp", str(inherited[0]), *argv[1:]]
    box = subprocess.Popen(
        argv, stdin=subprocess.PIPE, cwd="/", env=env, bufsize=0, pass_fds=inherited
    )
    assert box.stdin
    try:
        with contextlib.suppress(BrokenPipeError):
            for frame in frames:
                while frame:
                    frame = frame[box.stdin.write(frame) :]
    finally:
        _hold_signals()
        box.stdin.close()
        # That is enough, unless the supervisor is stuck in writing to the dead link.
        for timeout, insist in (1, box.terminate), (10, box.kill):
            try:
                box.wait(timeout)
            except subprocess.TimeoutExpired:
                insist()
        if scratch:  # in case the supervisor was killed before it could
            shutil.rmtree(scratch, ignore_errors=True)


def _readable(content: bytes) -> int:
    descriptor = os.memfd_create("seccomp")
    os.pwrite(descriptor, content, 0)
    return descriptor


def _become(name: str) -> None:
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        sys.exit(f"there is no user {name} to run boxes as (`box_user`)")
    if user.pw_uid == 0:
        sys.exit("`box_user` must name a user other than root")
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


if __name__ == "__main__":
    main(float(sys.argv[1]))
