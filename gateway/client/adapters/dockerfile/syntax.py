"""Reading a Dockerfile: its instructions, and the words and variables in them."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..box import Unsupported

#: They describe an image, and change nothing in a box.
IGNORED = {"EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"}
#: The instructions that are understood, and the flags that each may have.
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link"},
    **{name: set[str]() for name in ("ARG", "CMD", "ENV", "SHELL", "USER", "WORKDIR")},
}

_FLAG = re.compile(r"--([a-z-]+)(?:=(\S*))?\s+")
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_WORD = re.compile(rf"(?:{_QUOTED}|\$\{{[^}}]*\}}|\S)+")
_HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([^<"'\s]+)\2""")
_VARIABLE = r"\$(?:(?P<name>[A-Za-z_]\w*)|\{(?P<braced>(?:[^{}]|\{[^{}]*\})*)\})"
_MODIFIED = re.compile(r"(\w+)(?:(:?)([-+?])(.*))?", re.S)


class BuildFailed(Exception):
    """A Dockerfile is malformed, or one of its steps failed."""


@dataclass
class Heredoc:
    name: str
    content: str
    #: Whether variables in it stay as they are written.
    is_quoted: bool


@dataclass
class Instruction:
    line: int
    name: str
    #: What follows the flags.
    text: str
    flags: dict[str, str]
    #: By the word that opens each, such as `<<EOF`.
    heredocs: dict[str, Heredoc] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"Line {self.line} of the Dockerfile ({self.name} {self.text[:80]})"

    @property
    def array(self) -> list[str] | None:
        """Its arguments, if they are written as JSON."""
        with suppress(ValueError):
            value = json.loads(self.text)
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                return value
        return None

    @property
    def words(self) -> list[str]:
        """Its arguments, with their quotes and variables."""
        return self.array or _WORD.findall(self.text)


def read(dockerfile: Path) -> str:
    try:
        return dockerfile.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise BuildFailed(f"{dockerfile} is not UTF-8.") from None


def last_command(source: str) -> Instruction | None:
    """The last stage's own CMD, which Docker would start and a box does not."""
    command = None
    for step in parse(source):
        if step.name in ("FROM", "CMD"):
            command = step if step.name == "CMD" and step.array != [] else None
    return command


def parse(source: str) -> list[Instruction]:
    """Return the instructions to carry out. Raises Unsupported at the first that can't be."""
    if re.match(r"(?i)(#.*=.*\n)*#\s*escape\s*=\s*`", source):
        raise Unsupported("A box can't build a Dockerfile that has the `escape` directive.")
    lines, instructions = enumerate(source.split("\n"), 1), []
    while found := _next_line(lines):
        number, line = found
        name, *rest = line.split(None, 1)
        step = Instruction(number, name.upper(), "".join(rest), {})
        if step.name in IGNORED or (step.name, step.array) == ("ENTRYPOINT", []):
            continue
        if step.name not in _FLAGS:
            raise Unsupported(f"{step}: a box can't honour {step.name}.")
        while flag := _FLAG.match(step.text):
            # A cache only saves time, so a step does the same without one.
            is_other_mount = flag[1] == "mount" and "type=cache" not in (flag[2] or "").split(",")
            if flag[1] not in _FLAGS[step.name] or is_other_mount:
                raise Unsupported(f"{step}: a box can't honour {flag[0].strip()}.")
            step.flags[flag[1]], step.text = flag[2] or "", step.text[flag.end() :]
        if len(step.words) < (2 if step.name in ("COPY", "ADD") else 1):
            raise BuildFailed(f"{step} lacks an argument.")
        if step.name in ("RUN", "COPY", "ADD") and not step.array:
            for opening in filter(None, map(_HEREDOC.fullmatch, step.words)):
                step.heredocs[opening[0]] = _read_heredoc(step, opening, lines)
        instructions.append(step)
    return instructions


def _next_line(lines: Iterator[tuple[int, str]]) -> tuple[int, str] | None:
    """Join a line with its continuations. Comments and blank lines may come between them."""
    first, joined = 0, ""
    for number, line in lines:
        if (line := line.rstrip()) and not line.lstrip().startswith("#"):
            first, joined = first or number, joined + line.removesuffix("\\")
            if not line.endswith("\\"):
                break
    return (first, joined.strip()) if joined.strip() else None


def _read_heredoc(
    step: Instruction, opening: re.Match[str], lines: Iterator[tuple[int, str]]
) -> Heredoc:
    strips_tabs, quote, name = opening.groups()
    content: list[str] = []
    for _, line in lines:
        line = line.lstrip("\t") if strips_tabs else line
        if line == name:
            return Heredoc(name, "".join(content), bool(quote))
        content.append(f"{line}\n")
    raise BuildFailed(f"{step} has no closing {name}.")


def expand(word: str, variables: Mapping[str, str]) -> str:
    """Resolve quotes, backslashes and variables."""

    def resolve(match: re.Match[str]) -> str:
        if match[0][0] == '"':
            return substitute(match[0][1:-1], variables, escapable='"$\\')
        if match[0][0] == "$":
            return _value(match, variables)
        return match[0][1:-1] if match[0][0] == "'" else match[0][1]

    return re.sub(f"{_QUOTED}|{_VARIABLE}", resolve, word)


def substitute(text: str, variables: Mapping[str, str], escapable: str = "") -> str:
    """Resolve variables alone. A backslash is dropped before the `escapable` characters."""
    escape = rf"\\[{re.escape(escapable)}]|" if escapable else ""
    return re.sub(
        escape + _VARIABLE,
        lambda match: match[0][1] if match[0][0] == "\\" else _value(match, variables),
        text,
    )


def _value(variable: re.Match[str], variables: Mapping[str, str]) -> str:
    if not (parts := _MODIFIED.fullmatch(variable["name"] or variable["braced"])):
        raise Unsupported(f"{variable[0]} can't be expanded: only -, + or ? may follow a name.")
    name, colon, operator, other = parts.groups()
    is_set = bool(variables.get(name)) if colon else name in variables
    if operator == "?" and not is_set:
        raise BuildFailed(f"{name} must be set. {other}".strip())
    if operator == ("+" if is_set else "-"):
        return expand(other, variables)
    return variables.get(name, "")
