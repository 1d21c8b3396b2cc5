"""How each language's interpreter is started."""

import marshal
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sandbox.boxes.bundle import compile_for_boxes

Language = Literal["python", "javascript"]

_IN_BOX = Path(__file__).parent / "in_box"

#: The Python runner's modules, each after those that it imports.
_PYTHON_MODULES = ("imports", "side_channel", "images", "changes", "cells", "runner")

# Each loader reads its runner from descriptor 3, which keeps the source out of `ps`.
# A Python that has the same magic number takes the bytecode, and is spared compiling.
_PYTHON_LOADER = """\
import marshal, sys, _frozen_importlib as machinery, _frozen_importlib_external as external
with open(3, "rb") as file: magic, modules = marshal.loads(file.read())
for name, source, code in modules:
    module = sys.modules[name] = machinery.module_from_spec(machinery.ModuleSpec(name, None))
    same = magic == external.MAGIC_NUMBER
    exec(marshal.loads(code) if same else compile(source, name, "exec"), vars(module))
module.serve()
"""
_NODE_LOADER = """\
globalThis.$mport = (name, options) => import(name, options);
vm.runInThisContext(fs.readFileSync(3, "utf8"), "towline:runner");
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


def load_launchers() -> dict[Language, Launcher]:
    """This reads and compiles: call it in a thread."""
    sources = {
        f"_towline.{name}": (_IN_BOX / f"python/{name}.py").read_text(encoding="utf-8")
        for name in _PYTHON_MODULES
    }
    magic, code = compile_for_boxes(sources)
    modules = [(name, source, code[name]) for name, source in sources.items()]
    return {
        "python": Launcher(
            ("python3", "-u", "-c", _PYTHON_LOADER),
            marshal.dumps((magic, modules), 4),
        ),
        "javascript": Launcher(
            ("node", _NODE_OPTION, "-e", _NODE_LOADER), (_IN_BOX / "runner.js").read_bytes()
        ),
    }
