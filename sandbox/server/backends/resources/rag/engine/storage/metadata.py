"""Makes metadata searchable, and turns a `where` into a condition on it.

Each value is stored as a tag: its key, its type and the value itself, in hex digits that sort
as the values do. A filter is encoded in the same way, so the SQL that LanceDB parses holds only
this module's own words and digits, and never a character that a caller wrote.

The encoding is part of the stored format.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from schemas.errors import InvalidParams, OverLimit

from ...settings import (
    MAX_FILTER_CONDITIONS,
    MAX_FILTER_VALUES,
    MAX_METADATA_BYTES,
    MAX_METADATA_DEPTH,
)
from ...types import Where

_SORTED_BYTES = 64  # strings compare by this much, and are told apart by a hash of the whole
_KEY_BYTES = 25  # a key, and the offsets of it and its tag
_RANGES = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_OPERATORS = ("eq", "ne", "in", "nin", *_RANGES)


class Metadata(msgspec.Struct):
    """Stored metadata. `keys[i]` names the field whose value is `tags[i]`, or is "" in a list."""

    json: str
    tags: list[str]
    keys: list[str]

    @property
    def row_bytes(self) -> int:
        """About how much it adds to each chunk's row, which all repeat it."""
        return len(self.json) + sum(map(len, self.tags)) + _KEY_BYTES * len(self.keys)


def encode(metadata: dict[str, Any]) -> Metadata:
    tags, keys = [], []
    for key, value, listed in _leaves(None, metadata, False, 0):
        tags.append(_tag(key, value))
        keys.append("" if listed else _field(key, value))
    json = msgspec.json.encode(metadata)
    if len(json) > MAX_METADATA_BYTES:
        raise OverLimit(
            f"its metadata is {len(json)} bytes, over the limit of {MAX_METADATA_BYTES}; "
            "put long values in the text"
        )
    return Metadata(json.decode(), tags, keys)


def condition(where: Where) -> str:
    """SQL that holds for the rows whose metadata meets every entry of `where`."""
    tests = [
        (key, operator, operand)
        for key, test in where.items()
        for operator, operand in (test if isinstance(test, dict) and test else _plain(test)).items()
    ]
    if len(tests) > MAX_FILTER_CONDITIONS:
        raise OverLimit(f"`where` may hold {MAX_FILTER_CONDITIONS} conditions at most.")
    return " AND ".join(_test(*test) for test in tests)


def _plain(value: Any) -> Where:
    return {"in" if isinstance(value, list) else "eq": value}


def _test(key: str, written: str, operand: Any) -> str:
    operator = written.removeprefix("$")
    if key.startswith("$") and isinstance(operand, list | dict):
        raise InvalidParams(f"`where` has no {key}: its entries name fields, and must all hold.")
    if operator not in _OPERATORS:
        raise InvalidParams(
            f"where.{key}: {written!r} is not one of {', '.join(f'${o}' for o in _OPERATORS)}. "
            f'A nested field is written "{key}.{written}".'
        )
    if operator in _RANGES:
        if isinstance(operand, bool) or not isinstance(operand, int | float | str):
            raise InvalidParams(f"where.{key}: ${operator} takes a number or a string.")
        if isinstance(operand, str) and len(operand.encode()) > _SORTED_BYTES:
            raise OverLimit(
                f"where.{key}: ${operator} takes a string of {_SORTED_BYTES} bytes at most."
            )
        position = f"array_position(keys, '{_field(key, operand)}')"
        value = f"array_element(tags, CAST({position} AS BIGINT))"
        return f"{value} {_RANGES[operator]} '{_tag(key, operand)}'"

    values = operand if operator in ("in", "nin") else [operand]
    if not isinstance(values, list):
        raise InvalidParams(f"where.{key}: ${operator} takes a list.")
    if any(isinstance(value, list | dict) for value in values):
        raise InvalidParams(f"where.{key}: compare with strings, numbers, booleans or null.")
    if len(values) > MAX_FILTER_VALUES:
        raise OverLimit(f"where.{key} may list {MAX_FILTER_VALUES} values at most.")
    tags = ", ".join(f"'{_tag(key, value)}'" for value in values)
    has_one = f"array_has_any(tags, [{tags}])" if values else "false"
    return f"NOT {has_one}" if operator in ("ne", "nin") else has_one


def _leaves(
    key: str | None, value: Any, listed: bool, depth: int
) -> Iterator[tuple[str, Any, bool]]:
    if depth > MAX_METADATA_DEPTH:
        raise OverLimit(f"its metadata nests more than {MAX_METADATA_DEPTH} deep")
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(name if key is None else f"{key}.{name}", inner, listed, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(key, inner, True, depth + 1)
    else:
        yield key or "", value, listed


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _field(key: str, value: Any) -> str:
    """A tag's prefix, for a key and a type: a number never compares with a string."""
    kind = "s" if isinstance(value, str) else "n" if type(value) in (int, float) else "w"
    return _digest(key) + kind


def _tag(key: str, value: Any) -> str:
    if isinstance(value, str):
        data = value.encode()
        digits = data[:_SORTED_BYTES].hex() + (_digest(value) if len(data) > _SORTED_BYTES else "")
    elif value is None or isinstance(value, bool):
        digits = msgspec.json.encode(value).hex()
    else:
        digits = _sortable(value)
    return _field(key, value) + digits


def _sortable(number: float) -> str:
    """A number as hex digits that sort: the nearest double, then a long integer's remainder."""
    try:
        nearest = float(number) + 0.0  # no negative zero
    except OverflowError:
        raise OverLimit("a number in metadata is too large; send it as a string") from None
    [bits] = struct.unpack(">Q", struct.pack(">d", nearest))
    bits ^= 2**64 - 1 if nearest < 0 else 2**63
    rest = number - int(nearest) if isinstance(number, int) else 0
    if not rest:
        return f"{bits:016x}1"
    return f"{bits:016x}{2 if rest > 0 else 0}{rest % 2**1024:0256x}"
