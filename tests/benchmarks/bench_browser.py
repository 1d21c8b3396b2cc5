"""The browser. Targets are half of Playwright MCP's times on the same kind of machine."""

import time
from contextlib import ExitStack

from tests.benchmarks.measure import Session, memory_mb, p50, timings
from tests.harness import run_gateway
from tests.rigs.chromium import browser_config, ref_of, serve_site

FORM = """<title>Form</title><h1>Sign up</h1><label>Name <input></label><a href=/terms>Terms</a>
    <button onclick="count.innerText++">Add</button><p id=count>0</p>"""
LARGE = "<table>" + "<tr><td><a href=/item>An item</a><td>Some words<td><button>Buy</button>" * 1000
ANIMATED = """<style>@keyframes slide {to {left: 900px}}</style>
    <h1 style="position: absolute; left: 0; animation: slide 3s linear infinite">Moving</h1>"""
TICK = "new Promise(requestAnimationFrame)"
SESSIONS = 20
WATCH_SECONDS = 2


def run(report, directory):
    with serve_site() as site, run_gateway(directory, browser_config()) as gateway:
        form = site.add(FORM)
        report("fresh session to its first snapshot", fresh(gateway, form, 0.6), "ms", at_most=100)
        report("  with no pause for a spare browser to start", fresh(gateway, form, 0), "ms")
        with Session(gateway) as session:
            time_calls(report, session, form, site.add(LARGE))
            refusal = site.add("", headers={"X-Frame-Options": "deny"})
            framing = site.add(f"<iframe src={refusal}></iframe>")
            taken = timings(lambda: session.call("browser:navigate", url=framing), 3, warmup=1)
            report("navigate to a page whose iframe is refused", p50(taken), "ms", at_most=200)
            rate = frame_rate(session, site.add(ANIMATED))
            report("watching an animated page", rate, "frames/s", at_least=25)
            report("watching a still page", frame_rate(session, form), "frames/s", at_most=0)
        report(f"memory a session, at {SESSIONS}", memory(gateway, form), "MB", at_most=45)


def fresh(gateway, url, pause):
    taken = []
    for _ in range(9):
        time.sleep(pause)
        began = time.perf_counter()
        with Session(gateway) as session:
            assert "Sign up" in session.call("browser:navigate", url=url)["snapshot"]
            taken.append((time.perf_counter() - began) * 1000)
    return p50(taken)


def time_calls(report, session, form, large):
    def measure(work, tool, target=None, times=20, **params):
        taken = timings(lambda: session.call(f"browser:{tool}", **params), times, warmup=1)
        report(work, p50(taken), "ms", at_most=target)

    measure("navigate, with its snapshot", "navigate", 27, url=form)
    measure("navigate, without", "navigate", url=form, snapshot=False)
    button = ref_of(session.call("browser:snapshot"), "button")
    measure("click, with its snapshot", "click", 25, ref=button)
    measure("snapshot", "snapshot", 3.3)
    measure("screenshot", "screenshot", 17)
    measure("  a tick of Chromium's frame clock", "evaluate", expression=TICK)
    measure("evaluate", "evaluate", expression="1")
    measure("navigate to 1,000 table rows", "navigate", times=3, url=large)
    measure("  their snapshot", "snapshot", times=3)
    measure("  their Markdown", "read", times=3)


def frame_rate(session, url):
    """Frames a second, after the first that shows how things stand."""
    session.call("browser:navigate", url=url)
    time.sleep(0.5)
    watch = session.start("browser:watch", fps=30)
    session.receive()
    time.sleep(WATCH_SECONDS)
    session.start("call:cancel", id=watch)
    frames = 0
    while (message := session.receive()).get("id") != watch:
        frames += message.get("method") == "stream"
    return frames / WATCH_SECONDS


def memory(gateway, url):
    time.sleep(1)
    idle = memory_mb(gateway)
    with ExitStack() as sessions:
        for _ in range(SESSIONS):
            sessions.enter_context(Session(gateway)).call("browser:navigate", url=url)
        time.sleep(1)
        return (memory_mb(gateway) - idle) / SESSIONS
