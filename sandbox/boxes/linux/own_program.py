"""Running a module of ours in a new Python, which starts quickly as it has no site-packages."""

import os
import sys

_PACKAGE_PARENT = os.path.abspath(__file__).rsplit("/", __name__.count(".") + 1)[0]


def own_program(module: str) -> list[str]:
    """The command that calls a module's `main`. Its arguments may follow."""
    start = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", start, _PACKAGE_PARENT]
