"""Runs a program on this machine, and ends it when the gateway has closed the link or gone silent.

sshd may take hours to notice a dead link, and the program can't tell one from an idle session.
So the gateway's bytes come through here, in frames of a 4-byte length and a body, and an empty
frame is a heartbeat. The program's own bytes go straight to sshd.

The first frame is a query, or null, and is answered by a line after GREETING. The second says what
to run. All the others are for the program.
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

_EXIT_SIGNALS = (signal.SIGALRM, signal.SIGCHLD, signal.SIGHUP)


def main(silence_timeout: float) -> None:
    for number in _EXIT_SIGNALS:
        signal.signal(number, _exit)
    signal.signal(signal.SIGTERM, lambda *_: None)  # an agent's `pkill python` is not meant for us
    frames = _frames(silence_timeout)
    query = json.loads(next(frames))
    answer = query and _call(*query)
    sys.stdout.buffer.write(GREETING + json.dumps(answer).encode() + b"\n")
    sys.stdout.buffer.flush()
    _run(frames, **json.loads(next(frames)))


def _exit(*_: object) -> None:
    _ignore_signals()
    sys.exit()


def _ignore_signals() -> None:
    for number in _EXIT_SIGNALS:
        signal.signal(number, lambda *_: None)


def _frames(silence_timeout: float) -> Iterator[bytes]:
    while True:
        signal.setitimer(signal.ITIMER_REAL, silence_timeout)
        header = sys.stdin.buffer.read(4)
        if len(header) < 4:
            sys.exit()
        yield sys.stdin.buffer.read(int.from_bytes(header, "big"))


def _call(source: str, function: str, arguments: list[object]) -> object:
    module: dict[str, Any] = {}
    exec(source, module)
    return module[function](*arguments)


def _run(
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
        inherited.append(_descriptor_of(base64.b64decode(seccomp)))
        argv = [argv[0], "--seccomp", str(inherited[0]), *argv[1:]]
    child = subprocess.Popen(
        argv, stdin=subprocess.PIPE, cwd="/", env=env, bufsize=0, pass_fds=inherited
    )
    assert child.stdin
    try:
        with contextlib.suppress(BrokenPipeError):
            for frame in frames:
                while frame:
                    frame = frame[child.stdin.write(frame) :]
    finally:
        _ignore_signals()
        child.stdin.close()
        # That is enough, unless the program is stuck in writing to the dead link.
        for timeout, stop in (1, child.terminate), (10, child.kill):
            try:
                child.wait(timeout)
            except subprocess.TimeoutExpired:
                stop()
        if scratch:  # in case the program was killed before it could
            shutil.rmtree(scratch, ignore_errors=True)


def _descriptor_of(content: bytes) -> int:
    sender, receiver = socket.socketpair()
    with sender:
        sender.sendall(content)
    return receiver.detach()


if __name__ == "__main__":
    main(float(sys.argv[1]))
