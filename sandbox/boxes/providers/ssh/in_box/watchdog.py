"""Starts a box on this machine, and ends it when the gateway has closed the link or gone silent.

sshd may take hours to notice a dead link, and the supervisor can't tell one from an idle session.
So the gateway's bytes come through here, in frames of a 4-byte length and a body, and an empty
frame is a heartbeat. The supervisor's own bytes go straight to sshd.

The first frame holds `survey.py` and its arguments, and is answered by a line after GREETING. The
second says what to run. All the others are for the supervisor.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

GREETING = b"\0towline-watchdog\0"

_ENDINGS = (signal.SIGALRM, signal.SIGCHLD, signal.SIGHUP)


def main(silence_timeout: float) -> None:
    for number in _ENDINGS:
        signal.signal(number, _leave)
    signal.signal(signal.SIGTERM, lambda *_: None)  # an agent's `pkill python` is not meant for us
    frames = _frames(silence_timeout)
    answer = _survey(*json.loads(next(frames)))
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


def _survey(source: str, *arguments: object) -> object:
    module: dict[str, Any] = {}
    exec(source, module)
    return module["survey"](*arguments)


def _keep(
    frames: Iterator[bytes],
    argv: list[str],
    env: dict[str, str] | None,
    ids: list[int] | None,
    scratch: str | None,
    seccomp: str | None,
) -> None:
    if ids:
        os.setgroups([])
        os.setgid(ids[1])
        os.setuid(ids[0])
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
    sender, receiver = socket.socketpair()
    with sender:
        sender.sendall(content)
    return receiver.detach()


if __name__ == "__main__":
    main(float(sys.argv[1]))
