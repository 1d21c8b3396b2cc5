"""A tool's result as a model should get it: plain text without JSON's escapes, and pictures."""

import json
from typing import Any, NamedTuple

from .images import replace_images

#: Fields that say nothing when they are empty or false. Any other may be the very answer.
_ROUTINE = frozenset(
    {"stdout", "stderr", "content", "images", "events", "skipped", "warnings", "attachments"}
    | {"timed_out", "truncated", "restarted", "dropped", "loading", "ignored"}
)
#: Levels of lists and objects that are laid out. Deeper ones stay JSON.
_DEPTH = 4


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
    if isinstance(result, dict) and (fields := _telling(result)):
        if fields.keys() <= {"text", "structured"} and isinstance(fields.get("text"), str):
            return Rendered(_inline(fields["text"], 0), pictures)  # MCP servers say it both ways
        return Rendered(_lines(fields, _DEPTH), pictures)
    return Rendered(_inline(result, 0), pictures)


def _telling(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if value is not None and (value or name not in _ROUTINE)
    }


def _lines(fields: dict[str, Any], depth: int) -> str:
    """Return the short fields first, so that none is lost behind a long text."""
    entries = [_entry(name, value, depth) for name, value in fields.items()]
    return "\n".join(sorted(entries, key=lambda entry: "\n" in entry))


def _entry(name: str, value: Any, depth: int) -> str:
    if isinstance(value, str) and "\n" in value:
        return f"<{name}>\n{value}</{name}>"
    if name == "value":  # a program's own data, in which a null or a quoted number matters
        depth = 0
    if depth and isinstance(value, list) and any(isinstance(v, dict | list | str) for v in value):
        return "\n".join([f"{name}:", *(f"- {_inline(item, depth - 1)}" for item in value)])
    if depth and isinstance(value, dict) and (fields := _telling(value)):
        return f"{name}: {{{_inline(fields, depth)}}}"
    return f"{name}: {_inline(value, 0)}"


def _inline(value: Any, depth: int) -> str:
    if isinstance(value, str) and value:
        return value
    if depth and isinstance(value, list) and value:
        return "\n  - ".join(["", *(_inline(item, depth - 1) for item in value)])
    if depth and isinstance(value, dict) and (fields := _telling(value)):
        return ", ".join(_entry(name, member, depth - 1) for name, member in fields.items())
    return json.dumps(value, ensure_ascii=False)
