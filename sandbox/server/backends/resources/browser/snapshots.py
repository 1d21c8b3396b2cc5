"""Takes a tab's accessibility tree, without its passwords, and cuts long texts into parts."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio

from sandbox.server.backends import InvalidParams, OverLimit
from sandbox.server.backends.resources.browser.refs import Moment, Refs
from sandbox.server.backends.resources.browser.scripts import FIELD_VALUES, WAKE_FRAMES
from sandbox.server.backends.resources.browser.tab import Tab, clean

if TYPE_CHECKING:
    from playwright.async_api import Frame

HIDDEN = "[hidden]"
MAX_SNAPSHOT_CHARS = 16_000_000
#: DevTools can't send a tree that is much deeper.
MAX_DEPTH = 120
_FRAME_TIMEOUT = 3
_OFF_LOOP_CHARS = 50_000

# The tree is YAML. A key is in single quotes if it holds ": ", and a field's value follows either
# the key or, among the field's properties, `- text:`.
_FIELD = re.compile(
    r"""^(?P<indent>\ *)-\ (?='?(?P<role>textbox|searchbox|combobox|spinbutton|slider)\b)
        (?:'(?:[^'\n]|'')*+'|(?:[^:\n]|:(?![ \n]))*+):
        (?:(?:\n(?P=indent)\ \ -\ /.*)*\n(?P=indent)\ \ -\ text:)?\ (?P<value>.+)""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True)
class Part:
    text: str
    next_offset: int | None


def part_of(text: str, offset: int, limit: int) -> Part:
    """Up to `limit` characters from `offset`, ending with a whole line if that costs little."""
    if offset > len(text):
        raise InvalidParams(f"`offset` is past the end, which is at {len(text)}.")
    end = offset + limit
    if end >= len(text):
        return Part(text[offset:], None)
    end = text.rfind("\n", offset + limit // 2, end) + 1 or end
    return Part(text[offset:end], end)


async def take_snapshot(tab: Tab, refs: Refs) -> str:
    moment = Moment.of(tab)
    tree = await _tree_of(tab)
    if tab.documents != moment.documents:  # it is unknown which document that was
        moment = Moment.of(tab)
        tree = await _tree_of(tab)
    if len(tree) > MAX_SNAPSHOT_CHARS:
        raise OverLimit(
            f"The snapshot is longer than {MAX_SNAPSHOT_CHARS} characters. "
            "Pass snapshot: false, and use selectors or browser:evaluate."
        )
    values = await _field_values(tab) if _FIELD.search(tree) else None

    def finish() -> str:
        return refs.rename(clean(hide_passwords(tree, *values) if values else tree), moment)

    return await anyio.to_thread.run_sync(finish) if len(tree) > _OFF_LOOP_CHARS else finish()


async def _tree_of(tab: Tab) -> str:
    """Playwright waits for every iframe, and leaves out those that miss its deadline."""
    from playwright.async_api import TimeoutError

    frames = tab.page.frames
    if not all(frame.url for frame in frames):
        await tab.evaluate(WAKE_FRAMES)
    patience = _FRAME_TIMEOUT * 1000 if len(frames) > 1 else 10_000
    while True:
        with suppress(TimeoutError):
            return await tab.page.aria_snapshot(mode="ai", depth=MAX_DEPTH, timeout=patience)
        patience *= 4  # it is the page itself that is slow


def hide_passwords(
    tree: str, open_values: list[str], passwords: list[str], in_labels: list[str]
) -> str:
    """Hide the passwords, and each text box's value unless it is known to be none.

    The values are read after the tree, by when a login form may be gone: hence "unless".
    """
    showable, secret = set(map(_squeeze, open_values)), set(map(_squeeze, passwords))
    lines = tree.split("\n")
    parents = _parents(lines)
    number = position = 0
    for field in _FIELD.finditer(tree):
        number += tree.count("\n", position, field.start("value"))
        position = field.start("value")
        value = _unquote(field["value"])
        squeezed = _squeeze(value)
        if squeezed not in secret and (squeezed in showable or field["role"] != "textbox"):
            continue
        lines[number] = lines[number].removesuffix(field["value"]) + HIDDEN
        # A table's cell or row is named after all that it holds.
        ancestor = number
        while (ancestor := parents[ancestor]) >= 0:
            lines[ancestor] = _hide_in_name(lines[ancestor], value)
    for password in filter(None, {" ".join(value.split()) for value in in_labels}):
        lines = [_hide_in_name(line, password) for line in lines]
    return "\n".join(lines)


def _parents(lines: list[str]) -> list[int]:
    """For each line, the number of the line that it is nested in, or -1."""
    parents = []
    open_lines = [(-1, -1)]
    for number, line in enumerate(lines):
        indent = len(line) - len(line.lstrip(" "))
        while open_lines[-1][0] >= indent:
            open_lines.pop()
        parents.append(open_lines[-1][1])
        open_lines.append((indent, number))
    return parents


def _hide_in_name(line: str, secret: str) -> str:
    secret = json.dumps(secret, ensure_ascii=False)[1:-1]
    if line.lstrip(" ").startswith("- '"):
        secret = secret.replace("'", "''")
    start, end = line.find('"') + 1, line.rfind('"')
    if not 0 < start <= end:
        return line
    return line[:start] + line[start:end].replace(secret, HIDDEN) + line[end:]


def _unquote(value: str) -> str:
    if value.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(value))
    return value


def _squeeze(value: str) -> str:
    return re.sub(r"[\s\u200b\u00ad\ufeff]+", "", value)


async def _field_values(tab: Tab) -> tuple[list[str], list[str], list[str]]:
    from playwright.async_api import Error

    open_values: list[str] = []
    passwords: list[str] = []
    in_labels: list[str] = []

    async def ask(frame: Frame) -> None:
        patience = _FRAME_TIMEOUT if frame.parent_frame else None
        with anyio.move_on_after(patience), suppress(Error, TypeError, ValueError):
            shown, hidden, lent = await frame.evaluate(FIELD_VALUES)
            passwords.extend(map(str, hidden))
            in_labels.extend(map(str, lent))
            open_values.extend(map(str, shown))

    async with anyio.create_task_group() as tasks:
        for frame in tab.page.frames:
            if frame.url:  # a lazy iframe has none until it loads, and would never answer
                tasks.start_soon(ask, frame)
    return open_values, passwords, in_labels
