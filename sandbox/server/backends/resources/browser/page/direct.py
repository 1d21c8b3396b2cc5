"""The usual click or entry of text, at the cost of a question or two to the page.

Playwright asks several, and first gives each document a large script. So it is left what needs its
waiting or its explanations: an element that is missing, covered, moving or in an iframe.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import anyio
import msgspec

from sandbox.server.backends import ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.snapshot.world import call_script

Button = Literal["left", "middle", "right"]
#: Seconds for the page to say that a click missed. One that began a navigation delays the answer.
_VERDICT_TIMEOUT = 2


class Spot(NamedTuple):
    """Where the pointer reaches an element."""

    x: float
    y: float
    #: Whether it is in a link that downloads.
    downloads: bool


@dataclass(frozen=True)
class DirectElement:
    """An element of a tab's main document. If a method gives False or None, Playwright must try."""

    tab: Tab
    ref: str | None
    selector: str | None = None
    #: Whether the ref still counts if its element has been renamed.
    may_have_changed: bool = False

    async def exists(self) -> bool:
        return bool(await self._ask("exists"))

    async def spot(self, *, guarded: bool = False) -> Spot | None:
        """Bring it into view, and return its middle if that can be clicked this instant."""
        found = await self._ask("spot", guarded=guarded)
        if found == "scrolled":
            # Until it is drawn, the page may shift, and a click may go to an iframe that was there.
            await self.tab.wait_for_paint()
            found = await self._ask("spot", guarded=guarded)
        return None if found in (None, "scrolled") else msgspec.json.decode(found, type=Spot)

    async def hover(self) -> bool:
        """Move the pointer onto it, and return whether that could be done."""
        if not (spot := await self.spot()):
            return False
        await self.tab.page.mouse.move(spot.x, spot.y)
        # What the pointer has left may have closed, and so moved it.
        if (moved := await self.spot()) and moved != spot:
            await self.tab.page.mouse.move(moved.x, moved.y)
        return True

    async def click(self, button: Button = "left", count: int = 1) -> Spot | None:
        """Click it, and return where. A click that would hit something else is held back."""
        if not (spot := await self.spot(guarded=True)):
            return None
        await self.tab.page.mouse.click(spot.x, spot.y, button=button, click_count=count)
        with anyio.move_on_after(_VERDICT_TIMEOUT):
            if await self._ask("endGuard"):
                return None
        return spot

    async def replace_text(self, text: str) -> bool:
        """Replace the text of a plain field, and return whether it is one."""
        if not await self._ask("selectText"):
            return False
        keyboard = self.tab.page.keyboard
        await (keyboard.insert_text(text) if text else keyboard.press("Delete"))
        return True

    async def is_ticked(self) -> bool | None:
        ticked: bool | None = await self._ask("isTicked")
        return ticked

    async def _ask(self, name: str, **options: bool) -> Any:
        tab, documents = self.tab, self.tab.documents
        target = {
            "ref": self.ref,
            "selector": self.selector,
            "mayHaveChanged": self.may_have_changed,
            **options,
        }
        if self.ref or self.selector:
            with suppress(pw.Error, ToolError):
                answer = await call_script(tab, tab.devtools, tab.main_frame_id, name, target)
                return answer if tab.documents == documents else None
        return None
