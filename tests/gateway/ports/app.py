"""A web server for previews to lead to. It runs in a box, on the ports that its arguments name."""

import hashlib
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

STRAY = b"HTTP/1.1 418 -\r\nContent-Length: 0\r\n\r\n"


class App(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    requests = 0

    def log_message(self, *_):
        pass

    def answer(self, body, status=200, headers=()):
        head = [f"HTTP/1.1 {status} -", f"Content-Length: {len(body)}"]
        head += [f"{name}: {value}" for name, value in headers]
        content = b"" if self.command == "HEAD" else body
        self.wfile.write("\r\n".join([*head, "", ""]).encode() + content)

    def body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        pieces = []
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            pieces.append(self.rfile.read(size + 2)[:-2])
            if not size:
                break
        return b"".join(pieces)

    def handle_any(self):
        url = urlsplit(self.path)
        query = parse_qsl(url.query)
        if url.path == "/answer":  # with the status and the headers in the query
            status, *headers = query
            self.answer(b"<p>answered", int(status[1]), headers)
        elif url.path == "/bytes":
            self.answer(bytes(int(url.query)))
        elif url.path == "/refuse":
            self.close_connection = True
            self.answer(b"too large", 413)
        elif url.path == "/requests":  # how many this connection has had, up to the query's
            self.requests += 1
            self.close_connection = self.requests > int(url.query)
            if not self.close_connection:
                self.answer(b"%d" % self.requests)
        elif url.path == "/careless":  # leaves a body unread, and sends one even for HEAD
            self.wfile.write(b"HTTP/1.1 200 -\r\nContent-Length: %d\r\n\r\n" % len(STRAY))
            if self.command == "HEAD":
                self.rfile.peek()  # so late that the next request has come
            self.wfile.write(STRAY)
        elif url.path == "/junk":
            self.close_connection = True
            self.wfile.write(b"SSH-2.0-not-http\r\n\r\n")
        elif url.path == "/old":
            self.close_connection = True
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nuntil the end")
        elif url.path == "/events":
            self.events()
        elif url.path == "/echo":
            self.wfile.write(
                b"HTTP/1.1 101 -\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\nhello "
                % self.headers["Upgrade"].encode()
            )
            self.close_connection = True
            while data := self.rfile.read1():
                self.wfile.write(data)
        else:
            seen = {"method": self.command, "path": self.path, "port": self.server.server_port}
            seen["headers"] = {name.lower(): value for name, value in self.headers.items()}
            seen["sha256"] = hashlib.sha256(self.body()).hexdigest()
            self.answer(json.dumps(seen).encode(), headers=[("Content-Type", "text/html")])

    def events(self):
        """One chunk, and then what the file `next` asks for, once it exists."""
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 -\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
        while not os.path.exists("next") or not os.path.getsize("next"):
            time.sleep(0.01)
        with open("next") as file:
            if file.read() == "finish\n":
                self.wfile.write(b"5\r\nlast\n\r\n0\r\n\r\n")

    do_GET = do_HEAD = do_POST = do_PUT = do_PROPFIND = handle_any  # noqa: N815


if __name__ == "__main__":
    for port in sys.argv[1:]:
        server = ThreadingHTTPServer(("127.0.0.1", int(port)), App)
        threading.Thread(target=server.serve_forever).start()
    print("listening", flush=True)
