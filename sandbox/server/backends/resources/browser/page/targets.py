"""What an action is aimed at: an element, a point or neither."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TypedDict

from sandbox.server.backends import InvalidParams
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.direct import Button, DirectElement
from sandbox.server.backends.resources.browser.page.scripts import FREE_POINT
from sandbox.server.backends.resources.browser.page.tab import Tab


@dataclass(frozen=True)
class ActionTarget:
    """A call's `ref`, `selector`, `x` and `y`, checked to name at most one target."""

    actions: Actions
    ref: str | None = None
    selector: str | None = None
    x: float | None = None
    y: float | None = None
    #: What the names of its parameters start with.
    prefix: str = ""

    def __post_init__(self) -> None:
        p = self.prefix
        if (self.x is None) != (self.y is None):
            raise InvalidParams(f"Pass both `{p}x` and `{p}y`.")
        if sum(way is not None for way in (self.ref, self.selector, self.x)) > 1:
            raise InvalidParams(f"Name the target one way: `{p}ref`, `{p}selector` or a point.")
        size = self.actions.window.options.viewport
        if self.point and not (
            0 <= self.point[0] < size.width and 0 <= self.point[1] < size.height
        ):
            raise InvalidParams(
                f"({self.x:g}, {self.y:g}) is outside the viewport of {size.width} by "
                f"{size.height} pixels. Scroll first."
            )

    @property
    def point(self) -> tuple[float, float] | None:
        return None if self.x is None or self.y is None else (self.x, self.y)

    @property
    def timeout_ms(self) -> float:
        """How long the element is waited for, in Playwright's milliseconds."""
        return self.actions.window.settings.element_timeout * 1000

    def direct(self, tab: Tab, *, may_have_changed: bool = False) -> DirectElement:
        return DirectElement(tab, self.ref, self.selector, may_have_changed)

    async def element(self, tab: Tab) -> pw.Locator | None:
        if self.ref:
            return await self.actions.refs.locate(self.ref, tab)
        return tab.page.locator(self.selector) if self.selector else None

    async def require_element(self, tab: Tab) -> pw.Locator:
        if element := await self.element(tab):
            return element
        raise InvalidParams(f"Pass `{self.prefix}ref` or `{self.prefix}selector`.")

    async def position(self, tab: Tab) -> tuple[float, float]:
        """The point, or the middle of the element once it is in view."""
        if self.point:
            return self.point
        if spot := await self.direct(tab).spot():
            return spot.x, spot.y
        element = (await self.require_element(tab)).locator("aim=surface")
        await element.scroll_into_view_if_needed(timeout=self.timeout_ms)
        if box := await element.bounding_box(timeout=self.timeout_ms):
            return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        raise InvalidParams("The element is not visible.")

    async def move_pointer(self, tab: Tab) -> None:
        if not await self.direct(tab).hover():
            await tab.page.mouse.move(*await self.position(tab))


class Aim(TypedDict):
    """Options for Playwright's click or hover."""

    timeout: float
    position: pw.Position | None


async def aim(element: pw.Locator, timeout_ms: float) -> tuple[pw.Locator, Aim]:
    """Where the pointer reaches an element itself, and not a control in it or something over it.

    If there is no such point, Playwright waits for the middle, and then says what is in the way.
    """
    surface = element.locator("aim=surface")
    point = await surface.evaluate(FREE_POINT, timeout=timeout_ms)
    return surface, {"timeout": timeout_ms, "position": point}


async def click_when_ready(
    element: pw.Locator, timeout_ms: float, button: Button = "left", count: int = 1
) -> None:
    """Have Playwright click an element, once that is still, enabled and on top."""
    surface, options = await aim(element, timeout_ms)
    if options["position"]:
        # The pointer goes first, as it may shift the page: Playwright would drop the click unsaid.
        with suppress(pw.Error):  # it has gone again, which the click waits out or explains
            await surface.hover(force=True, **options)
        surface, options = await aim(element, timeout_ms)
    await surface.click(button=button, click_count=count, no_wait_after=True, **options)
