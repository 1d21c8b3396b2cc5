"""How each language's interpreter is started."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Language = Literal["python", "javascript"]

_IN_BOX = Path(__file__).parent / "in_box"
# Each command reads the interpreter's source from descriptor 8, which keeps it out of `ps`.
_PYTHON_LOADER = "with open(8, 'rb') as f: exec(compile(f.read(), '<towline>', 'exec'))"
_NODE_LOADER = (
    "globalThis.$mport = (name, options) => import(name, options);"
    "vm.runInThisContext(fs.readFileSync(8, 'utf8'), 'towline:runner')"
)
# Ending a loop from another thread skips the bookkeeping that these checks would miss.
_NODE_OPTIONS = "--no-force-async-hooks-checks"


@dataclass(frozen=True)
class Launcher:
    program: str
    command: bytes
    source: bytes


def load_launchers() -> dict[Language, Launcher]:
    """This reads files: call it in a thread."""
    return {
        "python": _launcher("python3", f"-u -c {shlex.quote(_PYTHON_LOADER)}", "runner.py"),
        "javascript": _launcher(
            "node", f"{_NODE_OPTIONS} -e {shlex.quote(_NODE_LOADER)}", "runner.js"
        ),
    }


def _launcher(program: str, arguments: str, source: str) -> Launcher:
    return Launcher(
        program, f"exec {program} {arguments}".encode(), (_IN_BOX / source).read_bytes()
    )
