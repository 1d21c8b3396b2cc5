"""The zygote's loop, and the monitor that it forks for each box.

A byte on stdin brings four descriptors: the box's stream and stderr, a control socket, and one for
`capture`'s answer. The zygote reads nothing else, so no box inherits memory that tells of another.
The monitor reads the `Plan` from the control socket, answers with its pid and forks the box's
process 1. It kills that when the socket ends, as it does with the gateway, and leaves once the box
has gone. Process 1 confines itself, and goes on as the supervisor, which the zygote has imported.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import gc
import marshal
import os
import sys

from sandbox.boxes.network.in_box import capture
from sandbox.boxes.supervisor import main as supervisor
from sandbox.in_box.server import LOADER

from . import container, runtime, syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from .container import Plan

_DESCRIPTORS, _INT_BYTES = 4, 4
_CONTROL, _NETWORK = 3, 4


def main() -> None:
    for name in list(LOADER.modules):  # once, for all supervisors to share
        __import__(name)
    capture.ruleset()
    runtime.uncover_host()  # where the source of a mount may be
    syscalls.prctl(syscalls.PR_SET_NAME, "towline-zygote")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    gc.freeze()  # a collection in a fork would copy every page
    os.write(1, b"\n")
    while True:
        data, rights, _, _ = requests.recvmsg(1, socket.CMSG_SPACE(_DESCRIPTORS * _INT_BYTES))
        if not data:
            return
        descriptors = memoryview(rights[0][2]).cast("i").tolist()
        try:
            if os.fork() == 0:
                requests.close()
                _exit_after(lambda: _monitor(*descriptors))  # noqa: B023 (called at once)
        except OSError as error:
            os.write(descriptors[1], str(error).encode())
        for descriptor in descriptors:
            os.close(descriptor)


def _monitor(stream: int, stderr: int, control: int, network: int) -> None:
    syscalls.prctl(syscalls.PR_SET_NAME, "towline-monitor")
    os.setsid()  # the zygote's group is killed when it is replaced
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, source in enumerate((stream, stream, stderr, control, network)):
        os.dup2(source, target)
    os.closerange(_NETWORK + 1, network + 1)
    with open(_CONTROL, "rb", closefd=False) as file:
        plan: Plan = marshal.loads(file.read(int(file.read(9))))
    os.write(_CONTROL, b"%d" % os.getpid())
    for path in plan["cgroups"]:
        container.write_file(path, "0")

    id_maps = container.make_id_maps(plan)
    ours, theirs = (end.detach() for end in socket.socketpair())
    syscalls.unshare(syscalls.CLONE_NEWPID)
    if (pid := os.fork()) == 0:
        os.close(ours)
        os.close(_CONTROL)
        _exit_after(lambda: _become_supervisor(plan, id_maps, theirs))
    try:
        os.close(theirs)
        os.close(_NETWORK)
        _give_ids(pid, plan["user_maps"], ours)
        os.closerange(0, _CONTROL)
        os.read(_CONTROL, 1)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _give_ids(pid: int, user_maps: list[dict[str, str]], box: int) -> None:
    """Map each user namespace as the box makes it. Only one in its parent can give it many ids."""
    for maps in user_maps:
        if not os.read(box, 1):
            return
        for name, lines in maps.items():
            container.write_file(f"/proc/{pid}/{name}", lines)
        if maps is not user_maps[-1]:
            syscalls.join_user_namespace(pid)
        os.write(box, b"\n")


def _become_supervisor(plan: Plan, id_maps: dict[str, int], monitor: int) -> None:
    def wait_for_ids() -> None:
        os.write(monitor, b"\n")
        if not os.read(monitor, 1):
            os._exit(1)

    syscalls.prctl(syscalls.PR_SET_NAME, "python3")
    # While we have privileges, nothing may be imported: the path might lead into the box's files.
    path, sys.path = sys.path, []
    container.enter(plan, id_maps, wait_for_ids, _NETWORK)
    sys.path = path
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    supervisor.main()


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Run the whole life of a fork."""
    try:
        work()
    except Exception as error:
        os.write(2, str(error).encode(errors="replace"))
    finally:
        os._exit(0)
