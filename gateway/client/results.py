"""A tool's result as a model should get it: plain text without JSON's escapes, and pictures."""

import json
import re
from typing import Any, NamedTuple

from .images import replace_images

#: Fields that say nothing when they are empty or false. Any other may be the very answer.
_ROUTINE = frozenset(
    {"stdout", "stderr", "content", "images", "events", "skipped", "warnings", "attachments"}
    | {"timed_out", "truncated", "restarted", "dropped", "loading", "ignored"}
)
#: What every result of a browser action has.
_PAGE_FIELDS = frozenset({"url", "title", "tab", "snapshot", "truncated", "events"})
#: A program's own data. It stays JSON, as a null or a quoted number may matter.
_DATA_FIELDS = frozenset({"value", "structured"})
#: Levels of lists and objects that are laid out. Deeper ones stay JSON.
_MAX_DEPTH = 4
_WORD = re.compile(r"\w+")


class Picture(NamedTuple):
    """An image, with its `data` in base64."""

    mime: str
    data: str


class Rendered(NamedTuple):
    """A result's text, and the pictures that it mentions, in order."""

    text: str
    pictures: list[Picture]


def render(result: Any) -> Rendered:
    """Lay a result out as `name: value` lines, with each text of several lines between tags.

    Such a text is exact, neither indented nor escaped, so that a model can quote it in an edit.
    """
    pictures: list[Picture] = []

    def attach(mime: str, data: str) -> str:
        pictures.append(Picture(mime, data))
        return f"picture {len(pictures)}"

    result = replace_images(result, attach)
    if isinstance(result, dict) and result.keys() >= _PAGE_FIELDS:
        result = _trim_page(result)
    if isinstance(result, dict) and (fields := _informative(result)):
        text = fields.get("text")
        if isinstance(text, str):
            if "structured" in fields and _words(fields["structured"]) <= _words(text):
                del fields["structured"]  # most MCP servers say it both ways
            if len(fields) == 1:
                return Rendered(_value(text, 0), pictures)
        return Rendered(_layout(fields, 0, "\n"), pictures)
    return Rendered(_value(result, _MAX_DEPTH), pictures)


def _words(value: Any) -> set[str]:
    """The words and numbers in a value, apart from its keys."""
    if isinstance(value, dict | list):
        return set().union(*map(_words, value.values() if isinstance(value, dict) else value))
    return set() if value is None else set(_WORD.findall(str(value).lower()))


def _trim_page(page: dict[str, Any]) -> dict[str, Any]:
    """A browser's result without what it says twice, or says again after every action."""
    arrival = {"type": "navigation", "tab": page["tab"], "url": page["url"]}
    events = page["events"] or []
    others = [event for event in events if event != arrival]
    trimmed = page | {"events": others}
    if page.get("status") == 200:
        del trimmed["status"]
    if not others:
        del trimmed["tab"]
    if not events and page["snapshot"] is None:
        del trimmed["url"]
    return trimmed


def _informative(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if value is not None and (value or name not in _ROUTINE)
    }


def _layout(fields: dict[str, Any], depth: int, separator: str) -> str:
    """Join the short fields first, so that none is lost behind a long one."""
    entries = [_entry(name, value, depth) for name, value in fields.items()]
    short = separator.join(entry for entry in entries if "\n" not in entry)
    long = (entry for entry in entries if "\n" in entry)
    return ("\n" + "  " * depth).join(filter(None, [short, *long]))


def _entry(name: str, value: Any, depth: int) -> str:
    if isinstance(value, str) and "\n" in value:
        return f"<{name}>\n{value}</{name}>"
    if name in _DATA_FIELDS:
        depth = _MAX_DEPTH
    if isinstance(value, dict) and _informative(value) and depth + 1 < _MAX_DEPTH:
        return f"{name}: {{{_value(value, depth + 1)}}}"
    text = _value(value, _MAX_DEPTH if isinstance(value, dict) else depth)
    return f"{name}:{text}" if text.startswith("\n") else f"{name}: {text}"


def _value(value: Any, depth: int) -> str:
    if isinstance(value, str) and value:
        return value
    if depth < _MAX_DEPTH:
        if isinstance(value, dict) and (fields := _informative(value)):
            return _layout(fields, depth, ", ")
        if isinstance(value, list) and any(isinstance(item, dict | list | str) for item in value):
            return "".join(f"\n{'  ' * depth}- {_value(item, depth + 1)}" for item in value)
    return json.dumps(value, ensure_ascii=False)
