"""`@register_api_tool`, which serves a plain function as a tool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, Unpack

from msgspec import Struct

from sandbox.server.core.decorators import Traits

Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class ApiTool:
    """A function and the arguments of its `@register_api_tool`."""

    name: str
    function: Callable[..., object]
    config_key: str
    settings: type[Struct] | None
    traits: Traits


registered: list[ApiTool] = []


def register_api_tool(
    name: str,
    *,
    config_key: str | None = None,
    settings: type[Struct] | None = None,
    **traits: Unpack[Traits],
) -> Callable[[Function], Function]:
    """Serve a function that needs no hooks.

    Args:
        name: A bare action, such as `weather`.
        config_key: The section of `apis` that `**config` receives. The default is `name`.
        settings: The shape of that section. A mistake there then stops the start.
        traits: What the tool declares about itself.
    """
    if not isinstance(name, str):
        raise TypeError('@register_api_tool needs a name: write @register_api_tool("action")')

    def register(function: Function) -> Function:
        registered.append(ApiTool(name, function, config_key or name, settings, traits))
        return function

    return register
