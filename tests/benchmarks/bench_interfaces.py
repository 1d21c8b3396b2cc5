"""Every tool through every interface, at its usual size and at ten times that.

`TOOLS="file:* visit"` in the environment picks some. `TOOLS=clients` picks the closing figures.
"""

import os
import time
from collections import defaultdict
from fnmatch import fnmatch

from tests.benchmarks.bench_shell import FIFTY_MB
from tests.benchmarks.interfaces import from_the_shell, open_interfaces
from tests.benchmarks.measure import Session, p50
from tests.benchmarks.workloads import EXCUSED, METHODS, WORKLOADS, Work
from tests.harness import run_gateway
from tests.rigs.chromium import browser_config, serve_site
from tests.sandbox.web.stand_ins import KEY, StandIn, deepl, serper

#: An interface is flagged if it adds this many ms and as much again as the raw socket takes.
ALLOWANCE = {"async": 1, "sync": 1, "js": 1, "mcp": 3, "cli": 200}
#: A cell is flagged if ten times the job takes this many times as long.
GROWTH = 15
FEWEST_ROUNDS, SECONDS_A_ROW = 3, 0.2
ECHO = Work("bash:run", {"command": "echo hi"})


def run(report, directory):
    patterns = os.environ.get("TOOLS", "*").split()

    def is_chosen(name):
        return any(fnmatch(name, pattern) for pattern in patterns)

    with (
        serve_site() as site,
        StandIn(serper) as search,
        StandIn(deepl) as translation,
        run_gateway(directory / "gateway", config(search, translation)) as gateway,
        Session(gateway) as raw,
        open_interfaces(gateway, raw, directory) as interfaces,
    ):
        tools = {tool["name"] for tool in raw.call("tools:list")["tools"]} - EXCUSED.keys()
        untimed = set(filter(is_chosen, tools | METHODS))
        assert untimed or is_chosen("clients"), f"No tool matches {patterns}"
        print(f"  {'p50 in ms':40}", *(f"{name:>7}" for name in interfaces))
        flags = []
        for resource, workload in WORKLOADS.items():
            if chosen := {tool for tool in untimed if resource_of(tool) == resource}:
                usual = time_all(interfaces, workload(raw.call, site, 1), chosen, raw)
                sized = (work for work in workload(raw.call, site, 10) if work.size)
                flags += print_rows(usual, time_all(interfaces, sized, chosen, raw))
                untimed -= {work.tool for work, _ in usual}
        assert not untimed, f"Add to workloads.py, or excuse there: {sorted(untimed)}"
        report("cells flagged", len(flags), "", at_most=0)
        if is_chosen("clients"):
            report_on_clients(report, gateway, interfaces, directory)


def config(search, translation):
    return browser_config() | {
        "resources": {resource: {} for resource in WORKLOADS if resource not in ("web", "gateway")},
        "apis": {
            "websearch": {"api_key": KEY, "url": search.url, "max_results": 100},
            "translate": {"api_key": KEY, "url": translation.url},
            "visit": {},
        },
    }


def resource_of(tool):
    if tool in METHODS:
        return "gateway"
    return tool.partition(":")[0] if ":" in tool else "web"


def time_all(interfaces, works, chosen, raw):
    rows = []
    over_mcp = {t["name"] for t in raw.call("tools:list")["tools"] if t["traits"]["for_models"]}
    for work in filter(lambda work: work.tool in chosen, works):
        if work.tool not in (*over_mcp, "file:upload", "file:download"):
            work.without += ("mcp",)
        times = medians(interfaces, work)
        if laggards(times):  # a few rounds may have been unlucky
            times = medians(interfaces, work, seconds=1)
        rows.append((work, times))
    for resource in raw.call("session:info")["resources"]:
        raw.call("session:close", resource=resource)
    return rows


def medians(interfaces, work, seconds=SECONDS_A_ROW):
    """The interfaces take turns, so that the machine's drift falls on all alike."""
    taken = defaultdict(list)

    def run_through(name):
        params = work.params() if callable(work.params) else work.params
        return interfaces[name](work.tool, params)

    names = [name for name in interfaces if name not in work.without]
    run_through(names[0])  # starts whatever the tool needs
    # A process a call would leave the caches cold for whoever came next, so it goes last.
    for turns in [n for n in names if n != "cli"], [n for n in names if n == "cli"]:
        until = time.monotonic() + seconds
        while turns and (len(taken[turns[0]]) < FEWEST_ROUNDS or time.monotonic() < until):
            for name in turns:
                taken[name].append(run_through(name))
    return {name: p50(taken[name]) if name in names else None for name in interfaces}


def laggards(times):
    return [name for name, ms in ALLOWANCE.items() if (times[name] or 0) > 2 * times["raw"] + ms]


def print_rows(usual, large):
    """Print each job above its larger self, and return what was flagged."""
    large, flags = iter(large), []
    for work, times in usual:
        flags += print_row(work.tool, work.size, times, {})
        if work.size:
            larger, larger_times = next(large)
            flags += print_row("", larger.size, larger_times, times)
    return flags


def print_row(tool, size, times, at_a_tenth):
    flags = [
        f"{name} grows {times[name] / before:.0f}x"
        for name, before in at_a_tenth.items()
        if before and (times[name] or 0) > GROWTH * before
    ] + [f"{name} adds much" for name in laggards(times)]
    cells = (f"{ms:7.{2 if ms < 10 else 0}f}" if ms else f"{'-':>7}" for ms in times.values())
    print(f"  {tool:21} {size:18}", *cells, *(f" FLAG {flag}" for flag in flags), flush=True)
    return flags


def report_on_clients(report, gateway, interfaces, directory):
    echo = medians(interfaces, ECHO, seconds=2)
    for name, target in ("async", 0.1), ("sync", 0.2), ("js", 0.1), ("mcp", 1):
        report(f"{name}: adds to `echo hi`", echo[name] - echo["raw"], "ms", at_most=target)
    alone = medians({"cli": from_the_shell(gateway.url, directory)}, ECHO, seconds=2)["cli"]
    report("cli: `echo hi` in a session of its own, start to finish", alone, "ms", at_most=200)
    for name, ms in medians(interfaces, Work("bash:run", {"command": FIFTY_MB})).items():
        report(f"{name}: 50 MB of output", 50_000 / ms, "MB/s")
    clients = {name: interfaces[name] for name in ("async", "sync", "js")}
    local = directory / "file"
    for megabytes in 5, 50:
        local.write_bytes(os.urandom(megabytes * 10**6))
        for verb, source, target in ("upload", str(local), "f"), ("download", "f", str(local)):
            work = Work(verb, {"source": source, "target": target})
            for name, ms in medians(clients, work).items():
                report(f"{name}: {verb} of {megabytes} MB", megabytes * 1000 / ms, "MB/s")
