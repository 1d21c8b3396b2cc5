"""Run the named areas' benchmarks, or all of them."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measure import report


def main(areas):
    if len(areas) == 1:
        print(areas[0], flush=True)
        with tempfile.TemporaryDirectory() as directory:
            importlib.import_module(f"tests.benchmarks.bench_{areas[0]}").run(
                report, Path(directory)
            )
        return
    everything = [p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py")]
    for area in areas or sorted(everything):
        # A process each, so that one area's libraries and threads don't weigh on the next.
        subprocess.run([sys.executable, "-m", __package__, area], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
