"""Shell commands in cells: putting variables into them, and running them."""

from __future__ import annotations

import re
import shutil
import subprocess
from typing import Any, List

from ..output import remark

_EXPANSION = re.compile(
    r"""\{\{(?P<escaped>[^{}]*)\}\}
    | (?<!\$)\{(?P<expression>(?P<first>[^\W\d]\w*)(?:[.\[(:!+\-*/ ][^{}]*)?)\}
    | (?<!\\)\$(?P<name>\$?[^\W\d]\w*)""",
    re.VERBOSE,
)


class Lines(List[str]):
    """The output of `x = !command`, with the shorthands of IPython's `SList`."""

    @property
    def s(self) -> str:
        return " ".join(self)

    @property
    def n(self) -> str:
        return "\n".join(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # pickle could not import this class

    def grep(self, pattern: str) -> Lines:
        return Lines(line for line in self if re.search(pattern, line, re.IGNORECASE))


def expand(command: str, variables: dict[str, Any]) -> str:
    """Fill in `{expression}` and `$name`. What names no Python variable is left to the shell."""

    def replace(match: re.Match[str]) -> str:
        if match["escaped"] is not None:
            return "{" + match["escaped"] + "}"
        if name := match["name"]:
            if name.startswith("$"):
                return name
            is_quoted = command.count("'", 0, match.start()) % 2
            return str(variables[name]) if name in variables and not is_quoted else match[0]
        first = match["first"]
        is_call = first in ("len", "str", "int", "repr") and match["expression"] != first
        if first not in variables and not is_call:
            return match[0]
        try:
            formatted = compile(f'f"""{match[0]}"""', "<command>", "eval")
        except SyntaxError:
            return match[0]
        return str(eval(formatted, variables))

    return _EXPANSION.sub(replace, command)


def run_command(command: str, capture: bool) -> Lines | None:
    """Run a command. As in a notebook its failure doesn't end the cell, but it is pointed out."""
    done = subprocess.run(
        [shutil.which("bash") or "/bin/sh", "-c", command],
        stdout=subprocess.PIPE if capture else None,
        stderr=subprocess.STDOUT if capture else None,
    )
    if done.returncode:
        remark(f"The command exited with code {done.returncode}.")
    return Lines(done.stdout.decode(errors="replace").splitlines()) if capture else None
