"""Checking what a caller passes to `session:open`."""

from typing import Any

import msgspec

from schemas.errors import InvalidParams


def check_options(
    resource: str, shape: type[msgspec.Struct] | None, options: dict[str, Any]
) -> Any:
    """Return `options` as an instance of `shape`, or raise InvalidParams."""
    known = shape.__struct_encode_fields__ if shape else ()
    choices = f"The options of {resource} are: {', '.join(known) or 'none'}."
    for name in options.keys() - known:
        raise InvalidParams(f"Unknown option {name!r}. {choices}")
    try:
        return shape and msgspec.convert(options, shape)
    except msgspec.ValidationError as error:
        raise InvalidParams(f"{error}. {choices}") from None
