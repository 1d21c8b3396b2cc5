"""How each language's interpreter is started."""

import importlib.util
import marshal
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Language = Literal["python", "javascript"]

_IN_BOX = Path(__file__).parent / "in_box"

# Each loader reads its runner from descriptor 8, which keeps the source out of `ps`.
# A Python that shares our magic number takes the bytecode, and is spared compiling.
_PYTHON_LOADER = """\
import marshal, _frozen_importlib_external as importer
with open(8, "rb") as file: magic, source, code = marshal.loads(file.read())
exec(marshal.loads(code) if magic == importer.MAGIC_NUMBER else compile(source, "<towline>", "exec"))
"""  # noqa: E501
_NODE_LOADER = """\
globalThis.$mport = (name, options) => import(name, options);
vm.runInThisContext(fs.readFileSync(8, "utf8"), "towline:runner");
"""
# Ending a loop from another thread skips the bookkeeping that these checks would miss.
_NODE_OPTION = "--no-force-async-hooks-checks"


@dataclass(frozen=True)
class Launcher:
    argv: tuple[str, ...]
    runner: bytes

    @property
    def program(self) -> str:
        return self.argv[0]

    @property
    def command(self) -> bytes:
        return f"exec {shlex.join(self.argv)}".encode()


def load_launchers() -> dict[Language, Launcher]:
    """This reads and compiles: call it in a thread."""
    source = (_IN_BOX / "runner.py").read_bytes()
    code = marshal.dumps(compile(source, "<towline>", "exec", dont_inherit=True))
    return {
        "python": Launcher(
            ("python3", "-u", "-c", _PYTHON_LOADER),
            marshal.dumps((importlib.util.MAGIC_NUMBER, source, code), 4),
        ),
        "javascript": Launcher(
            ("node", _NODE_OPTION, "-e", _NODE_LOADER), (_IN_BOX / "runner.js").read_bytes()
        ),
    }
