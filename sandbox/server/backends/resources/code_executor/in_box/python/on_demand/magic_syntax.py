"""Translating IPython's syntax to Python, with every line kept at its number."""

from __future__ import annotations

import re

#: The builtin that translated code calls, a `Magics`.
MAGICS = "__magics__"

_CELL_MAGIC = re.compile(r"((?:[ \t]*(?:#.*)?\n)*)[ \t]*%%(\w+)(.*)\n?")
_REST = r"(?P<rest>(?:\\\n|.)*)"
# Nothing in Python begins as any of these does.
_SHELL = re.compile(rf"(?P<bangs>!!?)(?!=){_REST}")
_LINE_MAGIC = re.compile(rf"%(?P<name>%?[A-Za-z_]\w*){_REST}")
_BARE_PIP = re.compile(rf"(?P<name>pip)(?= +(?:install|uninstall|list|show)\b){_REST}")
_HELP = re.compile(r"(?:\?\??[\w.]+|[\w.]+\?\??)[ \t]*$", re.MULTILINE)
_INDENT = re.compile(r"[ \t\f]*")
#: What decides where a magic may begin: strings, comments, brackets, line ends and separators.
_TOKEN = re.compile(
    r"""
      '''(?:\\.|[^\\])*?(?:'''|\\?\Z) | \"\"\"(?:\\.|[^\\])*?(?:\"\"\"|\\?\Z)
    | '(?:\\.|[^\\'\n])*'? | "(?:\\.|[^\\"\n])*"?
    | \#[^\n]* | \\\n | [][(){}\n] | [:;=](?=[ \t]*[!%])
    """,
    re.VERBOSE | re.DOTALL,
)


def translate(code: str) -> str:
    """Replace each magic with a call. Code that has none comes back as it is."""
    source = code.replace("\r\n", "\n")
    if cell := _CELL_MAGIC.match(source):
        before, name, arguments = cell.groups()
        return f"{before}{MAGICS}.cell({name!r}, {arguments.strip()!r}, {source[cell.end() :]!r})"
    parts, position = [], 0
    while indent := position < len(source) and _INDENT.match(source, position):
        start = indent.end()
        if magic := _translate_magic(source, start, source[position - 1 : position] == "="):
            call, end = magic
            is_first = position == 0  # where an indent can only be a slip
            parts += ["" if is_first else indent[0], call, "\n" * source.count("\n", start, end)]
        else:
            end = _next_start(source, start)
            parts.append(source[position:end])
        position = end
    python = "".join(parts)
    return code if python == source else python


def _translate_magic(source: str, start: int, is_assigned: bool) -> tuple[str, int] | None:
    """The Python for a magic that starts here, and where the magic ends."""
    if match := _HELP.match(source, start):
        name = "pinfo2" if "??" in match[0] else "pinfo"
        subject = match[0].strip("? \t")
        return f"{MAGICS}.line({name!r}, {subject!r})", match.end()
    for pattern in _SHELL, _LINE_MAGIC, _BARE_PIP:
        if match := pattern.match(source, start):
            rest = match["rest"].replace("\\\n", " ").strip()
            if pattern is _SHELL:
                name = "sx" if is_assigned or match["bangs"] == "!!" else "system"
            else:
                name = match["name"]
            return f"{MAGICS}.line({name!r}, {rest!r})", match.end()
    return None


def _next_start(source: str, start: int) -> int:
    """Where a magic could next begin: on a new line, or after `if x:`, `x = 1;` or `x =`."""
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] in "\n:;=" and depth <= 0:
            return token.end()
    return len(source)
