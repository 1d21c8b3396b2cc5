"""Finding the pictures in a result, for clients that show them apart from its text."""

from collections.abc import Callable
from typing import Any


def replace_images(value: Any, replacement: Callable[[str, str], str]) -> Any:
    """Return `value` with each image's `data` replaced by `replacement(mime, data)`."""
    if isinstance(value, list):
        return [replace_images(item, replacement) for item in value]
    if not isinstance(value, dict):
        return value
    if str(value.get("mime")).startswith("image/") and isinstance(value.get("data"), str):
        return value | {"data": replacement(value["mime"], value["data"])}
    return {key: replace_images(member, replacement) for key, member in value.items()}
