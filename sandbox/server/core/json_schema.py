"""JSON Schemas: making plain ones from types, checking against given ones, and summarizing both."""

import importlib
from typing import Any

import msgspec

from sandbox.workers import run_in_worker
from schemas.errors import ToolError

Schema = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_MANY_SCHEMAS = ("anyOf", "oneOf", "prefixItems")
_CHECK_TIMEOUT = 10
_MAX_MISTAKE_CHARS = 2000
_TOO_DEEP = "The params or the schema's references are nested too deeply"


def schema_of(annotation: object) -> Schema:
    """Describe a type without references or titles, for model APIs. May raise TypeError."""
    root = msgspec.json.schema(annotation)
    definitions = root.pop("$defs", {})

    def inline(schema: Any, within: frozenset[str]) -> Any:
        if not isinstance(schema, dict):
            return schema
        plain = {k: v for k, v in schema.items() if k not in ("title", "$ref", "discriminator")}
        if "$ref" in schema:
            name = schema["$ref"].removeprefix("#/$defs/")
            # A type that contains itself is spelled out once. Validation still goes all the way.
            target = {} if name in within else inline(definitions[name], within | {name})
            return target | plain
        for key in plain.keys() & _ONE_SCHEMA:
            plain[key] = inline(plain[key], within)
        for key in plain.keys() & _MANY_SCHEMAS:
            plain[key] = [inline(member, within) for member in plain[key]]
        if "properties" in plain:
            plain["properties"] = {k: inline(v, within) for k, v in plain["properties"].items()}
        if "prefixItems" in plain:
            # Drafts 7 and 2020-12 spell tuples differently, but agree on this looser form.
            plain["items"] = {"anyOf": plain.pop("prefixItems")}
        return plain

    return dict(inline(root, frozenset()))


async def find_mistake(schema: Schema, arguments: dict[str, Any] | None = None) -> str:
    """Say what is wrong with the arguments or, given none, with the schema. Empty if nothing is.

    It runs in a worker: a `pattern` can take for ever, and in a thread would stop the gateway.
    """
    try:
        job = msgspec.json.encode([schema, arguments])
    except RecursionError:
        return _TOO_DEEP
    return await run_in_worker(
        _find_mistake,
        job,
        returns=str,
        max_bytes=16 * _MAX_MISTAKE_CHARS,
        timeout=_CHECK_TIMEOUT,
        doing="Checking against the tool's schema",
        preload=_import_validator,
    )


def _import_validator() -> None:
    importlib.import_module("jsonschema")


def _find_mistake(job: bytes) -> str:
    import jsonschema
    from referencing import Registry, exceptions

    try:
        schema, arguments = msgspec.json.decode(job)
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        if arguments is None:
            draft.check_schema(schema)
        else:  # the default registry would download whatever address a `$ref` names
            draft(schema, registry=Registry()).validate(arguments)
    except (jsonschema.SchemaError, jsonschema.ValidationError) as error:
        return f"{error.message[:_MAX_MISTAKE_CHARS]} - at `{error.json_path[:200]}`"
    except RecursionError:
        return _TOO_DEEP
    except exceptions.Unresolvable as error:
        raise ToolError(
            f"The tool's schema lacks {error.ref}, which is never downloaded."
        ) from None
    return ""


def spell_type(schema: object) -> str:
    """Say in a few words what a schema accepts: `string | null`, `[integer]`."""
    if not isinstance(schema, dict):  # `true` is a schema too
        return "any"
    if isinstance(schema.get("type"), list):
        return " | ".join(schema["type"])
    if "anyOf" in schema:
        return " | ".join(dict.fromkeys(spell_type(member) for member in schema["anyOf"]))
    if "enum" in schema:
        return " | ".join(msgspec.json.encode(value).decode() for value in schema["enum"])
    if schema.get("contentEncoding") == "base64":
        return "base64"
    if schema.get("type") == "array":
        return f"[{spell_type(schema.get('items', {}))}]"
    return str(schema.get("type", "any"))
