"""JSON Schemas in the plain form that every model API accepts: no references, no titles."""

from typing import Any

import msgspec

Schema = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames")
_MANY_SCHEMAS = ("anyOf", "oneOf", "prefixItems")


def schema_of(annotation: object) -> Schema:
    """Describe a type. Raises TypeError if msgspec can't."""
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


def spell_type(schema: Schema) -> str:
    """Say in a few words what a schema accepts: `string | null`, `[integer]`."""
    if "anyOf" in schema:
        return " | ".join(dict.fromkeys(spell_type(member) for member in schema["anyOf"]))
    if "enum" in schema:
        return " | ".join(msgspec.json.encode(value).decode() for value in schema["enum"])
    if schema.get("contentEncoding") == "base64":
        return "base64"
    if schema.get("type") == "array":
        return f"[{spell_type(schema.get('items', {}))}]"
    return str(schema.get("type", "any"))
