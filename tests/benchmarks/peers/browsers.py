"""Whole tasks in real web apps, beside Playwright MCP and agent-browser: characters and time.

`python -m tests.benchmarks.peers.browsers [RUNS]` measures only these.
"""

import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from tests.benchmarks.measure import Session, p50
from tests.benchmarks.peers.browser_agents import AgentBrowserAgent, PlaywrightAgent, TowlineAgent
from tests.benchmarks.peers.browser_tasks import serve_tasks
from tests.benchmarks.peers.drivers import McpSession, agent_browser_command, playwright_mcp_server
from tests.harness import run_gateway
from tests.rigs import chromium

#: How many times fewer characters and milliseconds than the better peer's Towline means to take.
TARGET = 2
RUNS = 3
_PEERS = ("Playwright MCP", "agent-browser")


@contextmanager
def _contestants(directory):
    """Yield, by name, what makes an agent with a new browser."""
    lean = "--snapshot-mode", "none", "--codegen", "none"
    with (
        run_gateway(directory / "towline", chromium.browser_config()) as gateway,
        playwright_mcp_server(directory / "playwright", *lean) as port,
    ):

        @contextmanager
        def towline(frugal):
            with Session(gateway) as session:
                yield TowlineAgent(session, frugal=frugal)

        @contextmanager
        def playwright():
            with closing(McpSession(port)) as session:
                yield PlaywrightAgent(session)

        @contextmanager
        def agent_browser():
            with agent_browser_command(directory / "ab") as run:
                yield AgentBrowserAgent(run)

        yield {
            "Towline": lambda: towline(frugal=True),
            "Towline, every result as it comes": lambda: towline(frugal=False),
            **dict(zip(_PEERS, (playwright, agent_browser), strict=True)),
        }


def _measure(task, new_agent, runs):
    """The median characters and milliseconds, without the browser's start. None if it fails."""
    characters, times = [], []
    for _ in range(runs):
        with new_agent() as agent:
            agent.open("about:blank")
            agent.transcript.clear()
            began = time.perf_counter()
            try:
                task(agent)
            except AssertionError as failure:
                print(f"  {type(agent).__name__} failed: {str(failure)[:300]}", file=sys.stderr)
                return None
            times.append((time.perf_counter() - began) * 1000)
            characters.append(agent.characters)
    return p50(characters), p50(times)


def _verdict(figures, column):
    rivals = [figures[peer][column] for peer in _PEERS if figures[peer]]
    if not (rivals and figures["Towline"]):
        return ""
    ratio = min(rivals) / figures["Towline"][column]
    return f"{ratio:.2g}" if ratio >= TARGET else f"{ratio:.2g}, missed"


def print_tasks(directory, runs=RUNS):
    with serve_tasks(directory) as tasks, _contestants(directory) as contestants:
        print(f"\n| Task | {' | '.join(contestants)} | Times fewer characters | Times faster |")
        print("|---" + "|--:" * (len(contestants) + 2) + "|")
        for name, task in tasks.items():
            figures = {who: _measure(task, new, runs) for who, new in contestants.items()}
            cells = [f"{f[0]:,.0f} in {f[1]:,.0f} ms" if f else "failed" for f in figures.values()]
            cells += [_verdict(figures, 0), _verdict(figures, 1)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_tasks(Path(scratch), *map(int, sys.argv[1:]))
