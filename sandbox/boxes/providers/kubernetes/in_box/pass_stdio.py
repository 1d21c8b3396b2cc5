"""Passes the streams of an `exec` to process 1, then stays: they last as long as this process."""

import array
import os
import socket
import sys
import time

_WAIT = "trap '' HUP INT TERM; printf towline-stream 2>/dev/null >/proc/self/comm; read"


def main(pod_name: str) -> None:
    stdio = array.array("i", [0, 1, 2])
    with socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex("\0" + pod_name):
            time.sleep(0.01)
        connection.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, stdio)])
    never_written, held_open = os.pipe()
    os.dup2(never_written, 0)
    os.set_inheritable(held_open, True)
    # Under a name that no `pkill python` or `pkill bash` matches. It keeps stderr open, because
    # containerd closes stdin as soon as either output has ended.
    os.execvp("bash", ["towline-stream", "-c", _WAIT])


if __name__ == "__main__":
    main(sys.argv[1])
