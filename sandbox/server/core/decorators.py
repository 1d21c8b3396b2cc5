"""`@tool`, which marks a Backend's method as callable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

Method = TypeVar("Method", bound=Callable[..., object])

_MARK = "__towline_tool__"


@dataclass(frozen=True)
class ToolMark:
    name: str
    concurrent: bool


def tool(name: str, *, concurrent: bool = False) -> Callable[[Method], Method]:
    """Serve a method as the tool `resource:action`.

    Args:
        name: The backend's name, a colon and the action.
        concurrent: Let it run beside the session's other calls to this backend, which otherwise
            take turns in order of arrival.
    """
    if not isinstance(name, str):
        raise TypeError('@tool needs a name: write @tool("resource:action")')

    def mark(method: Method) -> Method:
        setattr(method, _MARK, ToolMark(name, concurrent))
        return method

    return mark


def marked_methods(backend_class: type) -> dict[str, ToolMark]:
    """Map method names to marks, in source order. An override keeps its parent's mark."""
    return {
        attribute: mark
        for ancestor in reversed(backend_class.__mro__)
        for attribute, member in vars(ancestor).items()
        if isinstance(mark := getattr(member, _MARK, None), ToolMark)
    }
