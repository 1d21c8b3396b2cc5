"""A scriptable HTTP server on loopback, for whatever sits in front of one."""

import ssl
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    client_port: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.server.seen.append(Seen(self.command, self.path, self.headers, self.client_address[1]))
        self.server.respond(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = serve  # noqa: N815

    def body(self) -> bytes:
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(pieces)

    def reply(self, body: bytes = b"", status: int = 200, headers: dict | None = None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Origin(ThreadingHTTPServer):
    """Calls `respond(handler)` for each request, and keeps what it has `seen`."""

    request_queue_size = 128

    def __init__(
        self,
        respond: Callable[[Handler], None],
        tls: ssl.SSLContext | None = None,
        host: str = "127.0.0.1",
    ):
        super().__init__((host, 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.respond = respond
        self.seen: list[Seen] = []
        self.port = self.server_address[1]
        self.authority = f"{host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.authority}"

    def handle_error(self, *args):
        if not isinstance(sys.exception(), OSError):  # clients may hang up when they please
            super().handle_error(*args)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def certify(authority: trustme.CA, *hosts: str) -> ssl.SSLContext:
    """The `tls` of an `Origin` whose certificate `authority` signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*hosts or ["127.0.0.1"]).configure_cert(context)
    return context
