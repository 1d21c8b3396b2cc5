"""A TCP relay on loopback whose connections a test can cut."""

import socket
import struct
import threading
from contextlib import suppress

from websockets.frames import Close, Frame, Opcode


class Relay:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open = []
        self.url = f"ws://127.0.0.1:{self._listener.getsockname()[1]}"
        #: How many connections it has carried.
        self.connections = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        """Reset every connection, losing whatever was on its way."""
        for _ in range(len(self._open)):  # not those that a quick client opens meanwhile
            with suppress(OSError), self._open.pop(0) as end:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)

    def send_close_frames(self, code):
        """Close both sides of every quiet connection, as a proxy does when it reloads."""
        ends, self._open = self._open, []
        frame = Frame(Opcode.CLOSE, Close(code, "").serialize())
        for near, far in zip(ends[::2], ends[1::2], strict=True):
            for end, mask in (far, True), (near, False):
                with suppress(OSError):
                    end.sendall(frame.serialize(mask=mask))
                    end.shutdown(socket.SHUT_WR)
        self._open += ends

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._port))
                self._open += [near, far]
                self.connections += 1
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    @staticmethod
    def _copy(source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(4096):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)
