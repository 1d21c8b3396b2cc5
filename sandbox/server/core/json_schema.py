"""JSON Schemas: making plain ones from types, compiling given ones, and summarizing either."""

from typing import TYPE_CHECKING, Any

import anyio
import msgspec

from schemas.errors import ConfigError

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

Schema = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_MANY_SCHEMAS = ("anyOf", "oneOf", "prefixItems")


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


async def compile_schema(tool: str, schema: Schema) -> "Validator":
    """Make a validator for a tool's input schema, or raise ConfigError."""

    def build() -> "Validator":
        # Imported here, in a thread, as it takes a while and most gateways never need it.
        import jsonschema
        import referencing

        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            draft.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ConfigError(f"The schema of {tool} is invalid: {error.message}") from None
        # The default registry would download whatever address a `$ref` names.
        return draft(schema, registry=referencing.Registry())

    if schema.get("type") != "object":
        raise ConfigError(f'The schema of {tool} must have "type": "object"')
    return await anyio.to_thread.run_sync(build)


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
