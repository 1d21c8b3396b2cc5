"""Tools as a model sees them: short definitions, and the names that model APIs allow."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Meta

from sandbox.server.core.json_schema import Schema
from sandbox.server.core.tool import Tool

_FOR_MODELS = "x-for-models"
#: `Annotated[bool, NOT_FOR_MODELS]` marks an optional parameter that only programs have a use for.
NOT_FOR_MODELS = Meta(extra_json_schema={_FOR_MODELS: False})

#: Guards against absurd input. A call that breaks one is told so, and some servers, such as
#: llama.cpp, refuse a whole request over an unanchored `pattern` or a large `maxLength`.
_GUARDS = {"minLength", "maxLength", "minItems", "maxItems", "pattern"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
#: A range is worth telling when it is a real choice, such as 1 to 5 stars.
_LARGEST_TOLD_MAXIMUM = 10
_TOOL_NAME = re.compile(r"(?<![^\s`(])[A-Za-z][\w-]*:[A-Za-z][\w-]*")


class Definition(NamedTuple):
    name: str
    description: str
    schema: Schema


def definitions(tools: list[Tool]) -> Iterator[Definition]:
    """Describe tools to a model. A schema that a tool's author wrote by hand stays as it is.

    A parameter that several tools of a resource describe alike is described by the first only.
    """
    aliases = {tool.name: tool.alias for tool in tools}
    described: set[tuple[str, str, str]] = set()
    for tool in tools:
        schema = tool.input_schema
        if not tool.has_own_schema:
            schema = _lean(schema)
            resource = tool.name.partition(":")[0]
            for name, parameter in schema["properties"].items():
                text = parameter.pop("description", "")
                if text and (resource, name, text) not in described:
                    described.add((resource, name, text))
                    parameter["description"] = with_aliases(text, aliases)
        description = with_aliases(tool.description, aliases)
        yield Definition(tool.alias, description, schema)


def with_aliases(text: str, aliases: dict[str, str]) -> str:
    """Spell the tools that a text names as a model calls them: `bash_read` for `bash:read`."""
    return _TOOL_NAME.sub(lambda name: aliases.get(name[0], name[0]), text)


def _lean(schema: Schema) -> Schema:
    """A copy of a schema made from a signature, without what tells a model nothing."""
    lean = {key: value for key, value in schema.items() if key not in _GUARDS}
    if lean.get("maximum", _LARGEST_TOLD_MAXIMUM + 1) > _LARGEST_TOLD_MAXIMUM:
        lean = {key: value for key, value in lean.items() if key not in _BOUNDS}
    for key in "default", "required", "additionalProperties":
        if lean.get(key) in (None, [], "") or lean[key] is False:
            lean.pop(key, None)
    for key in lean.keys() & {"items", "additionalProperties"}:
        if isinstance(lean[key], dict):
            lean[key] = _lean(lean[key])
    if "anyOf" in lean:
        lean["anyOf"] = [_lean(member) for member in lean["anyOf"]]
    if "enum" in lean and all(isinstance(value, str) for value in lean["enum"]):
        lean = {"type": "string"} | lean  # which Gemini requires
    if "properties" in lean:
        required = lean.get("required", ())
        parameters = {
            name: _lean(parameter if name in required else _without_null(parameter))
            for name, parameter in lean["properties"].items()
        }
        lean["properties"] = {k: v for k, v in parameters.items() if v.get(_FOR_MODELS, True)}
    return lean


def _without_null(schema: Schema) -> Schema:
    """A model leaves an optional parameter out, and needn't know that null would do too."""
    members = [member for member in schema.get("anyOf", ()) if member != {"type": "null"}]
    rest = {key: value for key, value in schema.items() if key != "anyOf"}
    if len(members) == 1:
        return dict(members[0]) | rest
    return {"anyOf": members} | rest if members else schema
