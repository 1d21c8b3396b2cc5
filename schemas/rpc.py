"""JSON-RPC 2.0 messages, as they travel."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

Id = int | float | str | None
Params = dict[str, Any] | list[Any]


class Request(Struct):
    """A call. Only an absent id makes it a notification: null, 0 and "" are answered."""

    jsonrpc: Literal["2.0"]
    method: str
    params: Params = {}
    id: Id | UnsetType = UNSET


class Notification(Struct, tag_field="jsonrpc", tag="2.0"):
    method: str
    params: Any
