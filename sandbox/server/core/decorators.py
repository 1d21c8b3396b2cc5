"""`@tool`, which marks a Backend's method as callable, and the traits that a tool declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict, TypeVar, Unpack

Method = TypeVar("Method", bound=Callable[..., object])

_MARK = "__towline_tool__"


class Traits(TypedDict, total=False):
    """What a tool declares about itself. Policy reads these, and never a tool's name."""

    #: It changes nothing that the session or anybody else has made.
    read_only: bool
    #: It streams until it is cancelled, so nobody should wait for its result.
    endless: bool
    #: It mostly waits. It keeps its place among its own socket's calls, but others' go ahead.
    waits: bool
    #: A read-only view of the session may call it.
    viewable: bool
    #: Its parameters may hold a password: all of them, or those named. Their values stay out of
    #: the audit log, and out of watchers' sight when a joined socket sends them.
    secret_input: bool | tuple[str, ...]
    #: False leaves it out of the definitions for models. The default is true unless it is endless.
    for_models: bool
    #: False leaves it out of the audit log, for a harmless tool that is polled.
    audited: bool


@dataclass(frozen=True)
class ToolMark:
    """The arguments of `@tool`, kept on the method."""

    name: str
    concurrent: bool
    traits: Traits


def tool(
    name: str, *, concurrent: bool = False, **traits: Unpack[Traits]
) -> Callable[[Method], Method]:
    """Serve a method as the tool `resource:action`.

    Args:
        name: The backend's name, a colon and the action.
        concurrent: Let it run beside the session's other calls to this backend, which otherwise
            take turns in order of arrival.
        traits: What the tool declares about itself.
    """
    if not isinstance(name, str):
        raise TypeError('@tool needs a name: write @tool("resource:action")')

    def mark(method: Method) -> Method:
        setattr(method, _MARK, ToolMark(name, concurrent, traits))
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
