"""Hand the streams of an `exec` to process 1, then stay: they last as long as this process."""

import array
import os
import socket
import sys
import time

with socket.socket(socket.AF_UNIX) as connection:
    while connection.connect_ex("\0" + sys.argv[1]):
        time.sleep(0.01)
    connection.sendmsg(
        [b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [0, 1, 2]))]
    )
silence, held_open = os.pipe()
os.dup2(silence, 0)
os.set_inheritable(held_open, True)
# Under a name that no `pkill python` or `pkill bash` matches. It keeps stderr open, because
# containerd closes stdin as soon as either output has ended.
WAIT = "trap '' HUP INT TERM; printf towline-stream 2>/dev/null >/proc/self/comm; read"
os.execvp("bash", ["towline-stream", "-c", WAIT])
