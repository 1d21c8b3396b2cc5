"""How each language's interpreter is started."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sandbox.server.backends import bundle, loader
from sandbox.server.backends.resources.code_executor.in_box.python import runner

Language = Literal["python", "javascript"]

# Each loader reads its runner from descriptor 3, which keeps the source out of `ps`.
_NODE_LOADER = """\
globalThis.$mport = (name, options) => import(name, options);
vm.runInThisContext(fs.readFileSync(3, "utf8"), "towline:runner");
"""
# Ending a loop from another thread skips the bookkeeping that these checks would miss.
_NODE_OPTION = "--no-force-async-hooks-checks"


@dataclass(frozen=True)
class Launcher:
    """An interpreter's command, and the runner that the command reads from descriptor 3."""

    argv: tuple[str, ...]
    runner: bytes

    @property
    def program(self) -> str:
        return self.argv[0]


def load_launchers() -> dict[Language, Launcher]:
    """Pack each language's runner. This blocks: call it in a thread."""
    node_runner = (Path(__file__).parent / "in_box/runner.js").read_bytes()
    return {
        "python": Launcher(("python3", "-u", "-c", loader(3)), bundle(runner.serve, detach=True)),
        "javascript": Launcher(("node", _NODE_OPTION, "-e", _NODE_LOADER), node_runner),
    }
