"""Reading a page: as a tree, as text, as pictures, by script and through its logs."""

from __future__ import annotations

import base64
from typing import Annotated, Any, Literal

import anyio
import msgspec
from msgspec import Meta

from sandbox.content.documents import html_to_markdown
from sandbox.content.images import ENVELOPE_BYTES, MAX_SIDE, fit_image
from sandbox.content.text import part_of
from sandbox.server.backends import (
    NOT_FOR_MODELS,
    Emit,
    Image,
    InvalidParams,
    OverLimit,
    Timeout,
    ToolError,
    tool,
)
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.dialogs import DialogOpen
from sandbox.server.backends.resources.browser.page.errors import Cause
from sandbox.server.backends.resources.browser.page.screencast import MAX_WATCHERS, stream_frames
from sandbox.server.backends.resources.browser.page.scripts import EVALUATE, VISIBLE_HTML
from sandbox.server.backends.resources.browser.page.tab import Tab, clean
from sandbox.server.backends.resources.browser.page.targets import ActionTarget
from sandbox.server.backends.resources.browser.snapshot.capture import off_loop_if_long
from sandbox.server.backends.resources.browser.snapshot.tree import IN_SCOPE, IN_VIEW
from sandbox.server.backends.resources.browser.types import (
    ConsoleLine,
    ConsoleLog,
    Evaluated,
    NetworkLog,
    Offset,
    PageState,
    PageText,
    Quality,
    Ref,
    Selector,
)

_MAX_LINE_CHARS = 1000
_MAX_HTML_CHARS = 32_000_000
_UNMARK_TIMEOUT = 5
_CAPTURE_RETRIES, _CAPTURE_RETRY_DELAY = 5, 0.2


class ReadingTools:
    @tool("browser:snapshot", read_only=True)
    async def snapshot(
        self,
        find: Selector | Annotated[list[Selector], Meta(max_length=20)] | None = None,
        ref: Ref | None = None,
        selector: Selector | None = None,
        viewport: bool = False,
        verbose: bool = False,
        offset: Offset = 0,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Return the page's tree with its `[ref=…]` marks, or only an element's or the viewport's.

        Args:
            find: Return only the lines with this text, or one of these, and what is around them.
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            verbose: Add links' URLs and all of long lists' options.
            offset: A truncated result's `next_offset`, to read on.
        """
        actions: Actions = session_info["actions"]
        target = ActionTarget(actions, ref, selector)
        if offset:
            tab = await actions.current()
            if tab.snapshot is None:
                raise ToolError("The page has changed. Start again from offset 0.")
            return actions.state(tab, offset)
        if not (find or ref or selector or viewport or verbose):
            return await actions.report(snapshot=True)
        if viewport and (ref or selector):
            raise InvalidParams("Pass either `viewport` or an element.")

        async def look(tab: Tab) -> PageState:
            element = await target.element(tab)
            if element or verbose:
                # Only a plain tree can be compared with later ones. And the script must have run
                # in the element's document before it can hear of it.
                actions.note_glance(await actions.take_snapshot(tab))
            if element:
                await element.dispatch_event("towline:scope", timeout=target.timeout_ms)
            tree = await actions.take_snapshot(tab, verbose=verbose)
            actions.note_glance(tree)
            if viewport and not find:
                return await actions.viewport(tab, tree)
            flag = IN_SCOPE if element else IN_VIEW if viewport else 0
            texts = [find] if isinstance(find, str) else find or []
            earlier = tab.snapshot
            tab.snapshot = await off_loop_if_long(len(tree.text), lambda: tree.excerpt(flag, texts))
            state = actions.state(tab, 0)
            if not state.truncated:
                tab.snapshot = earlier  # so that the offsets of the last view still hold
            return state

        try:
            return await actions.run(look)
        except DialogOpen:
            return actions.state(await actions.current(), None)

    @tool("browser:read", read_only=True)
    async def read(self, offset: Offset = 0, *, session_info: dict[str, Any]) -> PageText:
        """Return the page's text as Markdown, with its links, lists and tables.

        Args:
            offset: A truncated result's `next_offset`, to read on.
        """
        actions: Actions = session_info["actions"]
        display_url = actions.window.site.display_url

        async def read(tab: Tab) -> PageText:
            if not offset:
                html = await tab.page.evaluate(VISIBLE_HTML, _MAX_HTML_CHARS)
                if not isinstance(html, str):
                    raise OverLimit(f"The page is over the limit of {_MAX_HTML_CHARS} characters.")
                actions.window.chromium.relayed_bytes += len(html)
                document = await html_to_markdown(clean(html), url=display_url(tab.page.url))
                tab.markdown = document.text
                await tab.read_title()
            if tab.markdown is None:
                raise ToolError("The page has changed. Start again from offset 0.")
            part = part_of(tab.markdown, offset, actions.window.settings.result_chars)
            truncated = part.next_offset is not None
            return PageText(
                display_url(tab.page.url), tab.title, part.text, truncated, part.next_offset
            )

        return await actions.run(read)

    @tool("browser:screenshot", read_only=True)
    async def screenshot(
        self,
        full_page: bool = False,
        ref: Ref | None = None,
        selector: Selector | None = None,
        marks: bool = False,
        format: Annotated[Literal["png", "jpeg"], NOT_FOR_MODELS] = "png",
        quality: Annotated[Quality, NOT_FOR_MODELS] = 80,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> Image:
        """Take a picture of the viewport, whose pixels are `x` and `y`, or of one element.

        Args:
            full_page: Take the whole page, up to 8,000 pixels each way.
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            marks: Draw the refs on what is in the viewport.
            format: The image's format. A PNG that is too large to send becomes a JPEG.
            quality: For a JPEG, from 1 to 100.
        """
        target = ActionTarget(session_info["actions"], ref, selector)
        if full_page and (ref or selector):
            raise InvalidParams("Pass either `full_page` or an element.")
        jpeg_quality = quality if format == "jpeg" else None

        async def capture(tab: Tab) -> bytes:
            if element := await target.element(tab):
                box = await element.bounding_box(timeout=target.timeout_ms)
                if box and max(box["width"], box["height"]) > MAX_SIDE:
                    raise OverLimit(f"The element is over {MAX_SIDE} pixels. Pass `full_page`.")
                return await element.screenshot(
                    type=format, quality=jpeg_quality, timeout=target.timeout_ms
                )
            if full_page:
                return await tab.page.screenshot(
                    type=format,
                    quality=jpeg_quality,
                    full_page=True,
                    clip={"x": 0, "y": 0, "width": MAX_SIDE, "height": MAX_SIDE},
                )
            # Playwright's own would first wait for every iframe and font.
            request = {"format": format, "quality": quality, "optimizeForSpeed": True}
            answer = await tab.devtools.send("Page.captureScreenshot", request)
            return base64.b64decode(answer["data"])

        async def capture_with_retries(tab: Tab) -> bytes:
            for _ in range(_CAPTURE_RETRIES):
                try:
                    return await capture(tab)
                except pw.Error as error:
                    if not Cause.CAPTURE_FAILED.matches(error):
                        raise
                await anyio.sleep(_CAPTURE_RETRY_DELAY)
            return await capture(tab)

        async def capture_marked(tab: Tab) -> bytes:
            try:
                await target.actions.take_snapshot(tab, marked=True)
                return await capture_with_retries(tab)
            finally:
                with anyio.move_on_after(_UNMARK_TIMEOUT, shield=True):
                    await target.actions.take_snapshot(tab)

        picture = await target.actions.run(capture_marked if marks else capture_with_retries)
        target.actions.window.chromium.relayed_bytes += len(picture) * 4 // 3  # as base64
        return await fit_image(picture, emit.max_frame, emit.for_model)

    @tool("browser:watch", concurrent=True, read_only=True, endless=True, viewable=True)
    async def watch(
        self,
        fps: Annotated[float, Meta(ge=0.1, le=60)] = 10,
        quality: Quality = 60,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> None:
        """Stream `image` events of the active tab whenever it changes, until cancelled.

        Args:
            fps: The most frames to send in a second.
            quality: The JPEG quality, from 1 to 100.
        """
        if session_info["watchers"] >= MAX_WATCHERS:
            raise OverLimit(f"A browser may have {MAX_WATCHERS} watchers. Cancel one first.")
        session_info["watchers"] += 1
        try:
            await stream_frames(session_info["actions"], emit, fps, quality)
        finally:
            session_info["watchers"] -= 1

    @tool("browser:evaluate")
    async def evaluate(
        self,
        expression: str,
        ref: Ref | None = None,
        selector: Selector | None = None,
        timeout: Timeout | None = None,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> Evaluated:
        """Run JavaScript in the page, and return its value as JSON.

        Args:
            expression: An expression, statements or a function. It may use `await`.
            ref: An element to pass to the function.
            selector: A CSS or Playwright selector, in place of `ref`.
            timeout: In seconds, by default 30.
        """
        target = ActionTarget(session_info["actions"], ref, selector)
        limit = emit.max_frame - ENVELOPE_BYTES

        async def evaluate(tab: Tab) -> object:
            arguments = [expression, limit]
            if element := await target.element(tab):
                return await element.evaluate(EVALUATE, arguments, timeout=target.timeout_ms)
            return await tab.page.evaluate(f"rest => ({EVALUATE})(null, rest)", arguments)

        json = await target.actions.run(evaluate, timeout)
        if not isinstance(json, str):
            raise OverLimit(f"The value is over the limit of {limit} characters. Return less.")
        target.actions.window.chromium.relayed_bytes += len(json)
        try:
            value = msgspec.json.decode(json)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise ToolError(f"The value can't be sent as JSON: {error}") from None
        return Evaluated(value, target.actions.window.events.take())

    @tool("browser:console", read_only=True)
    async def console(self, clear: bool = False, *, session_info: dict[str, Any]) -> ConsoleLog:
        """Return the active tab's latest console messages and uncaught errors.

        Args:
            clear: Forget them, so that the next call shows only new ones.
        """
        actions: Actions = session_info["actions"]
        display_url = actions.window.site.display_url

        async def collect(tab: Tab) -> ConsoleLog:
            # Playwright's driver keeps them, so that a page that floods its log costs us nothing.
            messages = await tab.page.console_messages(filter="all")
            errors = await tab.page.page_errors(filter="all")
            if clear:
                await tab.page.clear_console_messages()
                await tab.page.clear_page_errors()
            lines = []
            for message in messages:
                url, line = message.location["url"], message.location["lineNumber"]
                source = f"{display_url(url)[:200]}:{line + 1}" if url else ""
                lines.append(
                    ConsoleLine(message.type, clean(message.text, _MAX_LINE_CHARS), source)
                )
            traces = [clean(error.stack or error.message, _MAX_LINE_CHARS) for error in errors]
            return ConsoleLog(_newest(lines, actions), _newest(traces, actions))

        return await actions.run(collect)

    @tool("browser:network", read_only=True)
    async def network(self, clear: bool = False, *, session_info: dict[str, Any]) -> NetworkLog:
        """Return the latest requests of all tabs, with each one's status or error.

        Args:
            clear: Forget them, so that the next call shows only new ones.
        """
        actions: Actions = session_info["actions"]
        log = actions.window.router.log
        requests = list(log.values())
        if clear:
            log.clear()
        return NetworkLog(_newest(requests, actions))


def _newest(entries: list[Any], actions: Actions) -> list[Any]:
    """The last entries of a log that fit a model's context."""
    room = actions.window.settings.result_chars
    for index in reversed(range(len(entries))):
        if room <= 0:
            return entries[index + 1 :]
        room -= len(msgspec.json.encode(entries[index]))
    return entries
