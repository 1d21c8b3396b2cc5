"""Towline and the bare libraries, doing the same work as the peers."""

from tests.benchmarks.bench_shell import (
    EMPTY_TOOL,
    FIFTY_MB,
    bare_gateway,
    empty_calls_per_second,
    fresh_session_ms,
)
from tests.benchmarks.measure import Session, p50, timings
from tests.benchmarks.peers import work
from tests.harness import run_gateway
from tests.rigs import chromium


def rates(gateway):
    return {
        work.CALLS: empty_calls_per_second(gateway, 1),
        work.PIPELINED_CALLS: empty_calls_per_second(gateway, 16),
    }


def bare(directory):
    with bare_gateway() as gateway, Session(gateway) as session:
        return rates(gateway) | {
            work.ECHO: p50(timings(lambda: session.call("x"), 3000)),
            work.OUTPUT: p50(timings(lambda: session.call("x", chunks=763), 5, 1)),
        }


def towline(directory):
    """On default settings, but that the browser may reach the benchmark's site."""
    directory.mkdir()
    (directory / "empty_tool.py").write_text(EMPTY_TOOL)
    config = {
        "box": {"network": {"allow": [chromium.SITE_ADDRESS]}},
        "plugins": ["empty_tool"],
        "resources": {"bash": {}, "code": {}, "browser": {}},
    }
    with work.site() as url, run_gateway(directory, config) as gateway, Session(gateway) as session:

        def median(times, method, **params):
            return p50(timings(lambda: session.call(method, **params), times))

        return {
            work.ECHO: median(3000, "bash:run", command="echo hi"),
            work.PYTHON: median(3000, "code:run", code="x=1"),
            work.PROCESS: median(500, "bash:exec", argv=["/bin/echo", "hi"]),
            work.OUTPUT: median(5, "bash:run", command=FIFTY_MB),
            work.FRESH_SHELL: fresh_session_ms(gateway, "bash:run", command="echo hi"),
            work.FRESH_PYTHON: fresh_session_ms(gateway, "code:run", code="x=1"),
            **rates(gateway),
            work.FRESH_BROWSER: fresh_session_ms(gateway, "browser:navigate", work.PAUSE, url=url),
            work.NAVIGATE: median(work.BROWSER_CALLS, "browser:navigate", url=url),
            work.CLICK: median(work.BROWSER_CALLS, "browser:click", selector="#count"),
            work.SCREENSHOT: median(work.BROWSER_CALLS, "browser:screenshot"),
        }


def without_spares(directory):
    config = {"box": {"spares": 0}, "resources": {"bash": {}, "code": {}}}
    with run_gateway(directory, config) as gateway:
        return {
            work.COLD_SHELL: fresh_session_ms(gateway, "bash:run", command="echo hi"),
            work.COLD_PYTHON: fresh_session_ms(gateway, "code:run", code="x=1"),
        }
