"""Measure Towline, the bare libraries and every peer in one run, and redraw the manual's chart.

OpenHands needs Python 3.12: `python3.12`, or whatever PYTHON312 names.
"""

import tempfile
from pathlib import Path

from tests.benchmarks.peers import (
    browsers,
    burst,
    checkpoints,
    containers,
    evaluation,
    jobs,
    ours,
    work,
)
from tests.benchmarks.peers.chart import chart
from tests.benchmarks.peers.drivers import PEERS
from tests.harness import ROOT


def spell(name, figure):
    if figure is None:
        return ""
    digits = f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
    return digits + work.RATES.get(name, " ms")


def main():
    figures = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, driver in (PEERS | {"bare": ours.bare, "Towline": ours.towline}).items():
            print(f"Measuring {name}", flush=True)
            figures[name] = driver(Path(directory, driver.__name__))
        figures["Towline"] |= ours.without_spares(Path(directory, "cold"))
        print("Measuring a burst of sessions", flush=True)
        for name, ms in burst.measure(Path(directory, "burst")).items():
            figures.setdefault(name, {})[work.BURST] = ms
        print("Measuring images", flush=True)
        for name, own in containers.measure(Path(directory, "images")).items():
            figures[name] = figures.get(name, {}) | own
        print("Measuring saved states", flush=True)
        for name, own in checkpoints.measure(Path(directory, "checkpoints")).items():
            figures[name] |= own
        for name, driver in jobs.CONTESTANTS.items():
            print(f"Measuring the rollouts and the tree search of {name}", flush=True)
            figures[name] |= driver(Path(directory, "jobs"))
        print("Measuring an evaluation", flush=True)
        for name, ms in evaluation.measure(Path(directory, "evaluation")).items():
            figures[name][work.EVALUATION] = ms

    print("\n| Work | Towline | Best peer | Times faster | Target | Bare libraries |")
    print("|---|--:|--:|--:|--:|--:|")
    rows, peers = [], figures.keys() - {"Towline", "bare"}
    for name, target in work.TARGETS.items():
        own, is_rate = figures["Towline"][name], name in work.RATES
        alike = work.COLD.get(name, name)
        rivals = {peer: figures[peer][alike] for peer in peers if alike in figures[peer]}
        best = (max if is_rate else min)(rivals, key=rivals.get)
        ratio = own / rivals[best] if is_rate else rivals[best] / own
        theirs = f"{best}, {spell(name, rivals[best])}"
        verdict = f"{target}, missed" if target and ratio < target else target or ""
        bare = spell(name, figures["bare"].get(name))
        print(f"| {name} | {spell(name, own)} | {theirs} | {ratio:.3g} | {verdict} | {bare} |")
        rows.append((name, ratio, f"{spell(name, own)} against {theirs}"))
    (ROOT / "docs/images/peers.svg").write_text(chart(rows))
    with tempfile.TemporaryDirectory() as directory:
        browsers.print_tasks(Path(directory))


if __name__ == "__main__":
    main()
