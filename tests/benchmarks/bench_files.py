"""The file tools, on small and large inputs."""

import base64
import hashlib
import os
import time

from tests.benchmarks.measure import Session, p50, timings
from tests.harness import run_gateway

MB = 1_000_000
PIECE, PIECES, IN_FLIGHT = 750_000, 400, 4


def run(report, directory):
    config = {"resources": {"bash": {}, "file": {}}}
    with run_gateway(directory, config) as gateway, Session(gateway) as session:

        def median(times, method, **params):
            return p50(timings(lambda: session.call(method, **params), times, warmup=1))

        text = "".join(f"line {number}\n" for number in range(100))
        report("file:write, 1 kB, p50", median(500, "file:write", path="a", content=text), "ms")
        report("file:read, 1 kB, p50", median(1000, "file:read", path="a"), "ms", at_most=0.4)
        edit = {"path": "a", "old": "line 99", "new": "line 99"}
        report("file:edit, 1 kB, p50", median(100, "file:edit", **edit), "ms", at_most=0.8)
        report("file:list, p50", median(100, "file:list"), "ms")

        session.call("bash:run", command="seq 12000000 > long")
        far = timings(lambda: session.call("file:read", path="long", offset=12_000_000), 1, 0)
        report("file:read, the last line of 97 MB, unread before", far[0], "ms")
        report("file:read, 15 MB page after page", _read_pages(session, "long", 1000), "ms")

        library = "cp -r $(python3 -c 'import os; print(os.path.dirname(os.__file__))') library"
        session.call("bash:run", command=library)
        for kind, pattern in ("text", "def isatty"), ("a regular expression", r"def \w+atty"):
            taken = median(3, "file:search", path="library", pattern=pattern)
            report(f"file:search of Python's library for {kind}", taken, "ms")
        taken = median(3, "bash:run", command=r"grep -rIE 'def \w+atty' library")
        report("  grep, for the same regular expression", taken, "ms")

        piece = os.urandom(PIECE)
        report("file:upload, 300 MB", _upload(session, piece), "MB/s", at_least=200)
        report("file:download, 300 MB", _download(session, piece), "MB/s", at_least=200)


def _read_pages(session, path, count):
    position = {}
    began = time.perf_counter()
    for _ in range(count):
        position = session.call("file:read", path=path, **position)["next"]
    return (time.perf_counter() - began) * 1000


def _upload(session, piece):
    bytes(16 * MB)  # see the supervisor's `storage`: page faults would slow this client
    data = base64.b64encode(piece).decode()
    calls = []
    began = time.perf_counter()
    for index in range(PIECES):
        place = {"path": "big", "offset": index * PIECE, "size": PIECES * PIECE}
        calls.append(session.start("file:upload", data=data, **place))
        if len(calls) == IN_FLIGHT:
            session.finish(calls.pop(0))
    for call in calls:
        session.finish(call)
    return PIECES * PIECE / MB / (time.perf_counter() - began)


def _download(session, piece):
    began = time.perf_counter()
    result = session.call("file:download", path="big")
    taken = time.perf_counter() - began
    assert result["sha256"] == hashlib.sha256(piece * PIECES).hexdigest()
    return result["size"] / MB / taken
