"""Chromium, and a web site for it to visit."""

import re
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import trustme

from sandbox.server.backends.resources.browser.chromium.executable import find_chromium
from schemas.errors import Unavailable
from tests.harness import alive
from tests.rigs import needs

#: To a session's browser 127.0.0.1 is its box, while this is the host, if the policy allows it.
SITE_ADDRESS = "127.0.0.2"


def executable():
    try:
        return find_chromium(None, Path())
    except Unavailable as error:
        return needs.lacking(str(error))


def browser_config(**settings):
    executable()
    return {
        "box": {"network": {"mode": "allowlist", "allow": [SITE_ADDRESS]}},
        "resources": {"bash": {}, "browser": {"config": settings}},
    }


def processes(gateway, sign):
    """The gateway's descendants that have `sign` in their command line, but for wrappers."""
    found = []
    for process in alive(gateway.descendants()):
        with suppress(psutil.Error):
            if sign in " ".join(process.cmdline()) and process.name() not in ("bwrap", "sh"):
                found.append(process)
    return found


def kill(victims):
    assert victims
    for process in victims:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Site(ThreadingHTTPServer):
    def __init__(self, address, https):
        super().__init__((address, 0), _Handler)
        self.origin = f"{'https' if https else 'http'}://{address}:{self.server_port}"
        if https:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            trustme.CA().issue_cert(address).configure_cert(tls)
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.pages = {}
        self.visits = []
        #: The headers and the client's port of the last request for each path.
        self.requests = {}

    def add(self, body, *, path=None, status=200, headers=None, gate=None):
        """Serve `body`, once the event `gate` is set if there is one, and return its URL."""
        path = path or f"/{len(self.pages)}"
        headers = {"Content-Type": "text/html; charset=utf-8"} | (headers or {})
        self.pages[path] = (status, headers, body.encode() if isinstance(body, str) else body, gate)
        return self.origin + path

    def handle_error(self, request, client_address):
        pass  # browsers hang up when they like


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.visits.append(self.path)
        self.server.requests[self.path] = (self.headers, self.client_address[1])
        page = self.server.pages.get(self.path.partition("?")[0], (404, {}, b"none", None))
        status, headers, body, gate = page
        if status == 401 and self.headers["Authorization"]:  # any login will do
            status = 200
        if gate:
            gate.wait(120)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_site(address=SITE_ADDRESS, *, https=False):
    with Site(address, https) as site:
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()


def told(state):
    """What a result says of the page: its snapshot, or the changes to that."""
    return state.get("changes", state["snapshot"])


def ref_of(state, label):
    """The ref that follows `label` on the first line that has both."""
    found = re.search(rf"(?m)^(?!-).*?{re.escape(label)}.*?\[ref=(\w+)\]", told(state))
    assert found, told(state)
    return found[1]
