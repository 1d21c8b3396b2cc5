"""What the benchmarks share: a lean client, timing, and rows of results.

Each `bench_AREA.py` here has `def run(report, directory)`. `make bench` runs them all, and
`python -m tests.benchmarks AREA` runs one.
"""

import itertools
import socket
import statistics
import time
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
import psutil
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from tests.harness import TOKEN


class Socket:
    """A blocking WebSocket with no thread or event loop, so that the client adds little."""

    def __init__(self, url, headers=None):
        parts = urlsplit(url)
        self._tcp = socket.create_connection((parts.hostname, parts.port), timeout=300)
        self._tcp.settimeout(None)
        self._tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._protocol = ClientProtocol(parse_uri(url), max_size=None)
        self._messages = []
        self._fragments = []
        request = self._protocol.connect()
        request.headers.update(headers or {})
        self._protocol.send_request(request)
        self._flush()
        while self._protocol.state.name == "CONNECTING" and not self._protocol.handshake_exc:
            self._fill()
        if self._protocol.handshake_exc:
            raise self._protocol.handshake_exc

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._tcp.close()

    def send(self, *messages):
        for message in messages:
            self._protocol.send_text(msgspec.json.encode(message))
        self._flush()

    def receive(self):
        while not self._messages:
            self._fill()
        return msgspec.json.decode(self._messages.pop(0))

    def acknowledge_at_once(self):
        self._tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def fileno(self):
        return self._tcp.fileno()

    def receive_ready(self):
        """Read once, and return every message that is then complete."""
        self._fill()
        messages, self._messages = self._messages, []
        return [msgspec.json.decode(message) for message in messages]

    def _fill(self):
        data = self._tcp.recv(256 * 1024)
        if not data:
            raise ConnectionError("the server hung up")
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Frame) and event.opcode < Opcode.CLOSE:
                self._fragments.append(event.data)
                if event.fin:
                    self._messages.append(b"".join(self._fragments))
                    self._fragments.clear()
        self._flush()

    def _flush(self):
        if data := b"".join(self._protocol.data_to_send()):
            self._tcp.sendall(data)


class Session(Socket):
    def __init__(self, gateway, query=""):
        super().__init__(f"{gateway.url}/?token={TOKEN}&{query}")
        self._ids = itertools.count(1)

    def start(self, method, /, **params):
        id = next(self._ids)
        self.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        return id

    def finish(self, id, on_event=None):
        while (message := self.receive()).get("id") != id:
            if on_event and "params" in message:
                on_event(message["params"])
        assert "result" in message, message
        return message["result"]

    def call(self, method, /, **params):
        return self.finish(self.start(method, **params))


def timings(action, times, warmup=3):
    """Run `action()` and return how many milliseconds each run took."""
    for _ in range(warmup):
        action()
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        taken.append((time.perf_counter() - began) * 1000)
    return taken


def p50(values):
    return statistics.median(values)


def p99(values):
    return sorted(values)[int(len(values) * 0.99)]


def memory_mb(gateway):
    """The proportional set size of the gateway and all its descendants."""
    total = 0
    for process in [psutil.Process(gateway.process.pid), *gateway.processes()]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def report(work, value, unit, *, at_most=None, at_least=None):
    """Print a figure beside its target."""
    verdict = ""
    if at_most is not None or at_least is not None:
        met = value <= at_most if at_least is None else value >= at_least
        target = f"≤ {at_most:,.6g}" if at_least is None else f"≥ {at_least:,.6g}"
        verdict = f"{'met' if met else 'MISSED':6} {target}"
    figure = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    print(f"  {work:62} {figure:>8} {unit:8} {verdict}".rstrip(), flush=True)
