"""Run the named areas' benchmarks, or all of them."""

import importlib
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measure import Report


def main():
    everything = [p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py")]
    report = Report()
    for area in sys.argv[1:] or sorted(everything):
        print(area, flush=True)
        with tempfile.TemporaryDirectory() as directory:
            importlib.import_module(f"tests.benchmarks.bench_{area}").run(report, Path(directory))
    print(f"{len(report.missed)} targets missed")


if __name__ == "__main__":
    main()
