"""The `file:*` tools. The work is done in the box, so no link or `..` can reach the host."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, Literal

import anyio
from msgspec import Meta, Struct

from sandbox.content.text import ResultChars
from sandbox.server.backends import (
    Backend,
    Box,
    Emit,
    InvalidParams,
    Section,
    TimedOut,
    Timeout,
    tool,
)
from sandbox.server.backends.resources.files.in_box import edit, listing, search, upload, watch
from sandbox.server.backends.resources.files.in_box.edit import Edited
from sandbox.server.backends.resources.files.in_box.patch import Patched, apply_patch
from sandbox.server.backends.resources.files.in_box.search import Matches
from sandbox.server.backends.resources.files.pages import Page, Reader
from sandbox.server.backends.resources.files.uploads import Upload, Uploads

MAX_LINK_BYTES = 4095

Path = Annotated[str, Meta(min_length=1, max_length=4096)]
Pattern = Annotated[str, Meta(min_length=1, max_length=10_000)]
Encoding = Annotated[str, Meta(min_length=1, max_length=40)]
Ordinal = Annotated[int, Meta(ge=1, le=2**53)]
Offset = Annotated[int, Meta(ge=0, le=2**53)]


class FileSettings(Section, frozen=True):
    #: The most text in one result of `file:read`, `file:list` or `file:search`.
    result_chars: ResultChars = 50_000
    #: Seconds that an edit, a patch, a listing or a search may take.
    timeout: Timeout = 30
    #: Seconds that an unfinished upload is kept while no piece of it comes.
    upload_timeout: Timeout = 600


class Written(Struct, omit_defaults=True):
    path: str
    size: int
    note: str | None = None


class Downloaded(Struct):
    path: str
    size: int
    sha256: str
    #: Its permissions.
    mode: int


class FileBackend(Backend):
    """The file tools. A session's calls run in order, so that no edit undoes another."""

    name, description, version = "file", "The files of the session's box", "1.0"
    Settings = FileSettings
    needs_box = True
    settings: FileSettings

    async def warmup(self) -> None:
        self._reader = Reader(self.settings.result_chars)

    async def initialize(self, worker_id: str, config: dict[str, Any]) -> dict[str, Any]:
        return {"uploads": Uploads(self.settings.upload_timeout)}

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        session_info["uploads"].close()
        self._reader.documents.forget(worker_id)

    async def checkpoint(
        self, worker_id: str, session_info: dict[str, Any], not_saved: list[str]
    ) -> None:
        paths = session_info["uploads"].unfinished_paths
        not_saved += (f"the unfinished upload to {path}" for path in paths)

    @tool("file:read", read_only=True)
    async def read(
        self,
        path: Path,
        offset: Ordinal = 1,
        limit: Ordinal = 2000,
        column: Ordinal = 1,
        encoding: Encoding | None = None,
        line_numbers: bool = False,
        *,
        box: Box,
        emit: Emit,
        worker_id: str,
    ) -> Page:
        """Read a page of a text, PDF, Office, notebook or mail file, or look at an image.

        To read on, pass the result's `next`.

        Args:
            path: Absolute, or from the workspace.
            offset: The first line, from 1.
            limit: The most lines.
            column: Where to start in a very long line.
            encoding: Such as cp1252, if it is not UTF-8.
            line_numbers: Begin each line with `N: `.
        """
        return await self._reader.read(
            box, emit, worker_id, path, offset, column, limit, encoding, line_numbers
        )

    @tool("file:write")
    async def write(self, path: Path, content: str, *, box: Box) -> Written:
        """Create a text file, or replace all of one. Missing directories are made.

        Args:
            path: Absolute, or from the workspace.
            content: The whole text.
        """
        data = content.encode()
        written = Written(await box.write_file(path, data), len(data))
        if (shell := box.shell_directory) and not path.startswith(("/", "~")):
            workspace = await box.workspace()
            if shell != workspace and not written.path.startswith(f"{shell}/"):
                written.note = f"The path starts at {workspace}, not at the shell's {shell}."
        return written

    @tool("file:edit")
    async def edit(
        self,
        path: Path,
        old: Annotated[str, Meta(min_length=1)],
        new: str,
        replace_all: bool = False,
        encoding: Encoding | None = None,
        *,
        box: Box,
    ) -> Edited:
        """Replace a piece of text in a file, and show the outcome.

        Args:
            path: Absolute, or from the workspace.
            old: The exact text, with enough around it to occur only once.
            new: What to put in its place.
            replace_all: Replace every occurrence.
            encoding: Such as cp1252, if it is not UTF-8.
        """
        async with self._time_limit(box, "Try a shorter `old`."):
            return await box.call(edit.edit, path, old, new, replace_all, encoding)

    @tool("file:patch")
    async def patch(self, patch: str, *, box: Box) -> Patched:
        """Add, change, move and delete files by a patch. If any part fails, nothing changes.

        Args:
            patch: A unified diff, or the `*** Begin Patch` form.
        """
        async with self._time_limit(box, "Try a smaller `patch`."):
            return await box.call(apply_patch, patch)

    @tool("file:list", read_only=True)
    async def list_files(
        self,
        path: Path = ".",
        depth: Annotated[int, Meta(ge=1, le=256)] | None = None,
        glob: Pattern | None = None,
        offset: Offset = 0,
        limit: Ordinal = 1000,
        skip_ignored: bool = False,
        *,
        box: Box,
    ) -> listing.Listing:
        """List a directory, or find files by name. It doesn't enter .git, node_modules or caches.

        Args:
            path: Absolute, or from the workspace.
            depth: By default 1, or all levels with a `glob`.
            glob: Only names that match, such as `*.py` or `src/**/*.{js,ts}`.
            offset: Entries to skip, to go on after a `truncated` result.
            limit: The most to return.
            skip_ignored: Leave out what .gitignore names.
        """
        advice = "Try a narrower `path`, a smaller `depth`, or `skip_ignored`."
        async with self._time_limit(box, advice):
            return await box.call(
                listing.list_entries,
                path=path,
                depth=depth or (256 if glob else 1),
                glob=glob,
                skip_ignored=skip_ignored,
                offset=offset,
                limit=limit,
                max_chars=self.settings.result_chars,
            )

    @tool("file:search", read_only=True)
    async def search(
        self,
        pattern: Pattern,
        path: Path = ".",
        glob: Pattern | None = None,
        literal: bool = False,
        ignore_case: bool = False,
        limit: Ordinal = 200,
        encoding: Encoding | None = None,
        skip_ignored: bool = False,
        context: Annotated[int, Meta(ge=0, le=50)] = 0,
        *,
        box: Box,
    ) -> Matches:
        """Find matching lines in files, as grep does. It skips .git, node_modules and caches.

        Args:
            pattern: A Python regular expression, tried on each line.
            path: Absolute, or from the workspace.
            glob: Only names that match, such as `*.py` or `src/**/*.{js,ts}`.
            literal: Take `pattern` as plain text.
            limit: The most to return.
            encoding: Such as cp1252, if it is not UTF-8.
            skip_ignored: Leave out what .gitignore names.
            context: Lines to add before and after each match.
        """
        advice = (
            "Try a narrower `path`, `skip_ignored`, or a `pattern` without nested repeats: (a+)+."
        )
        async with self._time_limit(box, advice):
            return await box.call(
                search.search,
                path=path,
                pattern=pattern,
                literal=literal,
                ignore_case=ignore_case,
                glob=glob,
                skip_ignored=skip_ignored,
                encoding=encoding,
                context=context,
                limit=limit,
                max_chars=self.settings.result_chars,
            )

    @tool("file:upload", for_models=False)
    async def upload(
        self,
        path: Path,
        data: bytes,
        offset: Offset = 0,
        size: Offset | None = None,
        id: Annotated[str, Meta(max_length=100)] | None = None,
        mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None,
        type: Literal["file", "directory", "symlink"] = "file",
        cancel: bool = False,
        *,
        box: Box,
        emit: Emit,
        session_info: dict[str, Any],
    ) -> Written:
        """Write bytes to a file. Send a large one in pieces, in order, each with `size`.

        Args:
            path: Absolute, or from the workspace.
            data: The bytes, as base64.
            offset: Where in the file they go. 0 starts the file anew. The result's `size` is
                the offset of the next piece.
            size: The whole file's size. The file is then replaced only by the last piece.
            id: Any text, to tell apart uploads to one path.
            mode: Permissions, such as 493 for rwxr-xr-x.
            type: For a directory `data` is empty, and for a symlink it is the target.
            cancel: Drop the unfinished upload.
        """
        if type != "file":
            if offset or cancel or len(data) > (MAX_LINK_BYTES if type == "symlink" else 0):
                raise InvalidParams(
                    f"A {type} is made in one call. Its `data` is empty for a directory, and up "
                    f"to {MAX_LINK_BYTES} bytes for a symlink."
                )
            if type == "directory":
                return Written(await box.call(upload.make_directory, path, mode), 0)
            made = await box.call(upload.make_link, path, data)
            return Written(made, len(data))
        if size is None:
            if id is not None or mode is not None or cancel:
                raise InvalidParams("`id`, `mode` and `cancel` need the whole file's `size`.")
            return Written(await box.write_file(path, data, offset=offset), offset + len(data))
        uploads: Uploads = session_info["uploads"]
        key = Upload(emit.connection, path, size, id)
        if cancel:
            uploads.drop(key)
            return Written(path, 0)
        return Written(await uploads.add(box, key, offset, data, mode), offset + len(data))

    @tool("file:download", read_only=True, for_models=False)
    async def download(self, path: Path, *, box: Box, emit: Emit) -> Downloaded:
        """Stream a file's bytes as `chunk` events, in base64, and return its size and checksum.

        It fails if the file changes meanwhile, other than by being appended to.

        Args:
            path: Absolute, or from the workspace.
        """
        file = await box.stream_file(path, partial(emit, "chunk"))
        return Downloaded(file.path, file.size, file.sha256, file.mode)

    @tool("file:watch", concurrent=True, read_only=True, endless=True)
    async def watch(
        self, path: Path = ".", recursive: bool = True, poll: bool = False, *, box: Box, emit: Emit
    ) -> None:
        """Stream the changes to a file, or below a directory, until cancelled.

        `ready` comes first. Each `changes` event is a list of `{path, deleted, directory}`.
        After `overflow`, changes were lost: list the files again.

        Args:
            path: A file or a directory. By default, the workspace.
            recursive: Follow subdirectories, but for .git, node_modules, caches and virtual
                environments.
            poll: Scan for changes, for a network mount whose changes the kernel doesn't see.
        """
        with await box.open(watch.watch, path, recursive, poll) as channel:
            report = await channel.message(watch.Report)
            await emit("ready", {"polling": report.polling})
            while True:
                report = await channel.message(watch.Report)
                if report.overflow:
                    await emit("overflow", {"polling": report.polling})
                else:
                    await emit("changes", report.changes)

    @asynccontextmanager
    async def _time_limit(self, box: Box, advice: str) -> AsyncIterator[None]:
        await box.workspace()  # starts the box, which must not count against the limit
        with anyio.move_on_after(self.settings.timeout) as scope:
            yield
        if scope.cancelled_caught:
            raise TimedOut(f"It was stopped after {self.settings.timeout:g} s. {advice}")
