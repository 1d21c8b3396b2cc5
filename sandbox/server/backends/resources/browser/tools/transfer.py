"""What passes between the browser and the workspace: files, cookies and storage."""

from __future__ import annotations

from typing import Annotated, Any, Literal, cast
from urllib.parse import urlsplit

import anyio
import msgspec
from msgspec import Meta

from sandbox.content.images import ENVELOPE_BYTES
from sandbox.server.backends import (
    NOT_FOR_MODELS,
    Box,
    Emit,
    InvalidParams,
    OverLimit,
    Timeout,
    tool,
)
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.network.uploads import choose_files, read_files
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.page.targets import ActionTarget, aim
from sandbox.server.backends.resources.browser.types import (
    Downloads,
    Exported,
    Imported,
    PageState,
    Printed,
    Ref,
    Selector,
    StorageState,
)

MAX_STATE_BYTES = 32 * 2**20
MAX_PDF_BYTES = 50 * 2**20


class TransferTools:
    @tool("browser:upload")
    async def upload(
        self,
        paths: Annotated[list[str], Meta(max_length=100)],
        ref: Ref | None = None,
        selector: Selector | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
        box: Box,
    ) -> PageState:
        """Give files from the workspace to a file input, or to the last click's file chooser.

        Args:
            paths: Up to 50 MiB in all.
            ref: The input, or a button that opens a chooser.
            selector: A CSS or Playwright selector, in place of `ref`.
            snapshot: True for the whole tree, false for none.
        """
        target = ActionTarget(session_info["actions"], ref, selector)
        files = await read_files(box, paths)

        async def upload(tab: Tab) -> None:
            element = await target.element(tab)
            if element:
                if await element.get_attribute("type", timeout=target.timeout_ms) == "file":
                    field = await element.element_handle(timeout=target.timeout_ms)
                    return await choose_files(field, files)
                tab.file_chooser = None
                surface, options = await aim(element, target.timeout_ms)
                await surface.click(**options)
                with anyio.move_on_after(target.timeout_ms / 1000):
                    while not tab.file_chooser:
                        await target.actions.window.changed.wait()
            chooser, tab.file_chooser = tab.file_chooser, None
            if not chooser:
                raise InvalidParams(
                    "No file chooser is open. Name a file input, or a button that opens one."
                )
            return await choose_files(chooser.element, files)

        return await target.actions.act(upload, snapshot)

    @tool("browser:downloads", read_only=True)
    async def downloads(
        self, timeout: Timeout | None = None, *, session_info: dict[str, Any]
    ) -> Downloads:
        """Wait for downloads under way, and list the latest with their paths in the workspace.

        Args:
            timeout: In seconds, by default 30.
        """
        actions: Actions = session_info["actions"]
        downloader = actions.window.downloader
        with anyio.move_on_after(timeout or actions.window.settings.default_timeout):
            await downloader.wait()
        return Downloads(list(downloader.listed))

    @tool("browser:pdf")
    async def pdf(
        self,
        path: str,
        paper: Literal["A4", "Letter"] = "A4",
        landscape: bool = False,
        *,
        session_info: dict[str, Any],
        box: Box,
    ) -> Printed:
        """Print the page to a PDF file."""
        actions: Actions = session_info["actions"]
        content = await actions.run(
            lambda tab: tab.page.pdf(
                format=paper, landscape=landscape, print_background=True, prefer_css_page_size=True
            )
        )
        actions.window.chromium.relayed_bytes += len(content) * 4 // 3  # as base64
        if len(content) > MAX_PDF_BYTES:
            raise OverLimit(f"The PDF is over the limit of {MAX_PDF_BYTES // 2**20} MiB.")
        return Printed(await box.write_file(path, content), len(content))

    @tool("browser:export_state")
    async def export_state(
        self, path: str | None = None, *, session_info: dict[str, Any], box: Box, emit: Emit
    ) -> Exported:
        """Return the cookies and storage, so that a later session can log in.

        Args:
            path: A file to write them to instead.
        """
        actions: Actions = session_info["actions"]
        found = await actions.run(lambda tab: tab.page.context.storage_state(indexed_db=True))
        state = msgspec.convert(found, StorageState)
        json = msgspec.json.encode(state)
        if path:
            return Exported(path=await box.write_file(path, json))
        if len(json) > emit.max_frame - ENVELOPE_BYTES:
            raise OverLimit(
                "The state is too large for a frame. Pass `path` to write it to a file."
            )
        return Exported(state)

    @tool("browser:import_state", secret_input=True)
    async def import_state(
        self,
        state: Annotated[StorageState | None, NOT_FOR_MODELS] = None,
        path: str | None = None,
        *,
        session_info: dict[str, Any],
        box: Box,
    ) -> Imported:
        """Replace all cookies and storage with what browser:export_state gave.

        Args:
            state: The exported `state`, in place of `path`.
            path: The file that it wrote.
        """
        actions: Actions = session_info["actions"]
        if path and not state:
            try:
                content = await box.read_file(path, max_bytes=MAX_STATE_BYTES)
                state = msgspec.json.decode(content.decode("utf-8-sig"), type=StorageState)
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise InvalidParams(f"{path} is no exported state: {error}") from None
        elif path or not state:
            raise InvalidParams("Pass either `state` or `path`.")
        await actions.run(lambda tab: _replace_state(tab.page.context, state))
        return Imported(len(state.cookies), len(state.origins))


async def _replace_state(context: pw.BrowserContext, state: StorageState) -> None:
    async def put(cookies: Any, origins: Any) -> None:
        # Playwright forgets the origins that a state doesn't name, and would not export them again.
        urls = [urlsplit(frame.url) for page in context.pages for frame in page.frames]
        open_origins = {f"{url.scheme}://{url.netloc.rpartition('@')[2]}" for url in urls}
        empty: Any = [
            {"origin": o, "localStorage": []} for o in open_origins if o.startswith("http")
        ]
        await context.set_storage_state({"cookies": cookies, "origins": [*empty, *origins]})

    before = await context.storage_state(indexed_db=True)
    await context.add_cookies(cast(Any, state.cookies))  # a bad one fails before all is cleared
    try:
        await put(state.cookies, state.origins)
    except pw.Error:
        await put(before["cookies"], before["origins"])
        raise
