"""Moving a folder to or from the box, with its modes and links. Each file is all or nothing.

What the box says of its files is untrusted: a download writes only below its target.
"""

import asyncio
import itertools
import os
import posixpath
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath

from . import transfers
from .calls import Dispatcher
from .errors import OverLimit, ToolError
from .local_files import allowed_mode, temporary_path
from .transfers import Result

MAX_DEPTH = 256
#: Files up to this size travel several at a time. Larger ones go alone, to keep memory flat.
_SMALL_BYTES = 1024 * 1024
_SMALL_AT_ONCE = 8
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_SPECIAL = "It is not a file, a folder or a link."

Copy = Callable[[], Awaitable[Result]]


@dataclass
class _Tree:
    """What a folder holds. Paths start at it and use `/`, and its own path is empty."""

    folders: dict[str, int] = field(default_factory=dict)  # path: mode, parents first
    files: dict[str, int] = field(default_factory=dict)  # path: size
    links: dict[str, str] = field(default_factory=dict)  # path: target
    skipped: dict[str, str] = field(default_factory=dict)  # path: reason

    def summary(self, path: str, size: int) -> Result:
        skipped = [{"path": name, "reason": reason} for name, reason in self.skipped.items()]
        return {"path": path, "size": size, "files": len(self.files), "skipped": skipped}


async def is_folder(dispatcher: Dispatcher, path: str) -> bool:
    try:
        await dispatcher.call("file:list", path=path, limit=1)
    except ToolError:
        return False
    return True


async def upload(dispatcher: Dispatcher, source: Path, target: str) -> Result:
    tree = await asyncio.to_thread(_scan_local, source)
    if await is_folder(dispatcher, target):
        await _refuse_links(dispatcher, target, tree)
        del tree.folders[""]  # it keeps its mode
    root = (await dispatcher.call("file:upload", path=target, data=b"", type="directory"))["path"]

    def make(name: str, data: bytes = b"", **params: object) -> Awaitable[Result]:
        return dispatcher.call("file:upload", path=posixpath.join(root, name), data=data, **params)

    def copy(name: str) -> Awaitable[Result]:
        return transfers.upload(
            dispatcher, source / name, posixpath.join(root, name), copy_mode=True
        )

    await _run_concurrently(
        partial(make, name, type="directory", mode=mode | stat.S_IRWXU)
        for name, mode in tree.folders.items()
    )
    size = await _copy_files(tree, copy)
    await _run_concurrently(
        partial(make, name, os.fsencode(link), type="symlink") for name, link in tree.links.items()
    )
    for name, mode in reversed(tree.folders.items()):
        if mode & stat.S_IRWXU != stat.S_IRWXU:  # so far it had to be writable
            await make(name, type="directory", mode=mode)
    return tree.summary(root, size)


async def download(dispatcher: Dispatcher, source: str, target: Path) -> Result:
    root, tree = await _scan_box(dispatcher, source)

    async def copy(name: str) -> Result:
        path = posixpath.join(root, name)
        with _explaining_encoding(name):
            return await transfers.download(dispatcher, path, target / name, copy_mode=True)

    await asyncio.to_thread(_prepare, target, tree)
    size = await _copy_files(tree, copy)
    await asyncio.to_thread(_finish, target, tree)
    return tree.summary(root, size)


async def _refuse_links(dispatcher: Dispatcher, target: str, tree: _Tree) -> None:
    """Raise if the box has a link where a file or a folder is to go: it would be followed."""
    waiting = [""]
    while waiting:
        folder = waiting.pop()
        for entry in (await _list_all(dispatcher, posixpath.join(target, folder)))["entries"]:
            name = posixpath.join(folder, entry["name"])
            if entry["type"] == "directory" and name in tree.folders:
                waiting.append(name)
            elif entry["type"] == "symlink" and (name in tree.files or name in tree.folders):
                path = posixpath.join(target, name)
                raise ToolError(f"{path} is a link, which an upload doesn't follow. Remove it.")


@contextmanager
def _explaining_encoding(name: str) -> Iterator[None]:
    """Say why a listed name can't be found: a listing replaces the bytes that aren't UTF-8."""
    try:
        yield
    except ToolError as error:
        if _REPLACEMENT in name and "No such file" in str(error):
            raise ToolError(f"The name of {name!r} in the box is not UTF-8. Rename it.") from None
        raise


def _scan_local(root: Path) -> _Tree:
    tree, waiting = _Tree(), [""]
    while waiting:
        folder = waiting.pop()
        tree.folders[folder] = (root / folder).stat().st_mode & 0o777
        for path in sorted((root / folder).iterdir()):
            name, status = posixpath.join(folder, path.name), path.lstat()
            if name.encode(errors="ignore").decode() != name:
                raise OSError(f"The name of {str(path)!a} is not UTF-8. Rename it.")
            if stat.S_ISDIR(status.st_mode):
                waiting.append(name)
            elif stat.S_ISREG(status.st_mode):
                tree.files[name] = status.st_size
            elif stat.S_ISLNK(status.st_mode):
                tree.links[name] = os.readlink(path)
            else:
                tree.skipped[name] = _SPECIAL
    return tree


async def _scan_box(dispatcher: Dispatcher, source: str) -> tuple[str, _Tree]:
    """Return the folder's absolute path, and what it holds.

    Each folder is listed by itself, as a deeper listing leaves out .git and its like.
    """
    tree, waiting, root = _Tree(), [""], ""
    while waiting:
        folder = waiting.pop()
        if folder.count("/") >= MAX_DEPTH:
            raise OverLimit(f"{source} is more than {MAX_DEPTH} folders deep.")
        with _explaining_encoding(folder):
            listing = await _list_all(dispatcher, posixpath.join(source, folder))
        root = root or posixpath.normpath(listing["path"])
        tree.folders[folder] = listing["mode"] & 0o777
        for entry in listing["entries"]:
            if not _is_plain_name(entry["name"]):
                raise ToolError(f"{source} holds a name that can't be saved: {entry['name']!r}")
            name = posixpath.join(folder, entry["name"])
            if entry["type"] == "directory":
                waiting.append(name)
            elif entry["type"] == "file":
                tree.files[name] = entry["size"]
            elif entry["type"] != "symlink":
                tree.skipped[name] = _SPECIAL
            elif _REPLACEMENT in entry["name"] + entry["target"]:
                tree.skipped[name] = "It is a link whose name or target is not UTF-8."
            elif _stays_inside(entry["target"], depth=name.count("/")):
                tree.links[name] = entry["target"]
            else:
                tree.skipped[name] = f"It is a link that may lead outside, to {entry['target']!r}."
    return root, tree


async def _list_all(dispatcher: Dispatcher, path: str) -> Result:
    entries: list[Result] = []
    while True:
        page = await dispatcher.call("file:list", path=path, offset=len(entries), limit=10_000)
        for skipped in page["skipped"]:
            raise ToolError(f"{skipped['path']} can't be read: {skipped['reason']}")
        entries += page["entries"]
        if not page["truncated"]:
            return {**page, "entries": entries}


def _is_plain_name(name: str) -> bool:
    """Whether it names one thing inside a folder, by this system's rules for paths."""
    path = PurePath(name)
    return name != ".." and path.parts == (name,) and not path.anchor and "\0" not in name


def _stays_inside(link: str, depth: int) -> bool:
    """Whether a link stays in the folder. After a name, itself maybe a link, `..` could leave."""
    parts = PurePath(link).parts
    down = list(itertools.dropwhile("..".__eq__, parts))
    return len(parts) - len(down) <= depth and all(map(_is_plain_name, down))


def _prepare(target: Path, tree: _Tree) -> None:
    """Make the folders. No link is written through: one that is in the way is refused."""
    if target.is_dir():
        del tree.folders[""]  # it keeps its mode
    for name in [*tree.folders, *tree.files]:
        if (path := target / name).is_symlink():
            raise OSError(f"{path} is a link, which a download doesn't follow. Remove it.")
    target.mkdir(0o700, parents=True, exist_ok=True)
    allowed = allowed_mode(target)
    tree.folders = {name: mode & allowed for name, mode in tree.folders.items()}
    for name, mode in tree.folders.items():
        (target / name).mkdir(0o700, exist_ok=True)
        (target / name).chmod(mode | stat.S_IRWXU)


def _finish(target: Path, tree: _Tree) -> None:
    """Make the links and set the folders' modes. Links are last, so no file goes through one."""
    for name, link in tree.links.items():
        temporary = temporary_path((target / name).parent)
        temporary.symlink_to(link)
        try:
            temporary.replace(target / name)
        finally:
            temporary.unlink(missing_ok=True)
    for name, mode in reversed(tree.folders.items()):
        (target / name).chmod(mode)


async def _copy_files(tree: _Tree, copy: Callable[[str], Awaitable[Result]]) -> int:
    """Copy every file, and return the number of bytes."""
    small = (partial(copy, name) for name, size in tree.files.items() if size <= _SMALL_BYTES)
    total = await _run_concurrently(small)
    for name, size in tree.files.items():
        if size > _SMALL_BYTES:
            total += (await copy(name))["size"]
    return total


async def _run_concurrently(copies: Iterable[Copy]) -> int:
    """Run them a few at a time, and add up their sizes. The first failure stops the rest."""
    waiting = iter(copies)

    async def work() -> int:
        return sum([(await copy())["size"] for copy in waiting])

    workers = [asyncio.create_task(work()) for _ in range(_SMALL_AT_ONCE)]
    try:
        return sum(await asyncio.gather(*workers))
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
