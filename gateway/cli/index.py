"""`towline index`: load an operator's files into a collection, whether or not a gateway runs."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import AsyncGenerator

import anyio
import msgspec
from tqdm import tqdm

from gateway.cli.config_option import add_config_option, chosen_config
from gateway.cli.output import print_error
from gateway.cli.owner_options import add_owner_options, chosen_owner
from sandbox.concurrency.background import open_background
from sandbox.config import ConfigFile
from sandbox.server.backends.resources.rag.client import Engine
from sandbox.server.backends.resources.rag.in_box.corpus import walk
from sandbox.server.backends.resources.rag.indexing import File, IndexJob, Progress
from sandbox.server.backends.resources.rag.protocol import PIECE_BYTES, Delete, Files, Target
from sandbox.server.backends.resources.rag.settings import SESSION, RagSettings
from sandbox.server.backends.resources.rag.types import Deleted, Indexed, Name
from schemas.errors import ConfigError, RpcError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or a glob")
    parser.add_argument(
        "--collection", type=_collection, default="default", metavar="NAME", help="default: default"
    )
    parser.add_argument(
        "--prune", action="store_true", help="remove the files that those folders no longer hold"
    )
    add_owner_options(parser, "collection")
    add_config_option(parser)


def run(arguments: Namespace) -> int:
    """The exit code is 1 if a path that was named is skipped, or if nothing is indexed."""
    named = {os.path.abspath(os.path.expanduser(path)) for path in arguments.paths}
    pruned = list(filter(os.path.isdir, named)) if arguments.prune else []
    if arguments.prune and not pruned:
        print_error("--prune needs a folder among the paths, and none is one.")
        return 1
    config = chosen_config(arguments)
    settings = _settings(config)
    if not (owner := chosen_owner(arguments, config)):
        return 1
    target = Target(arguments.collection, owner)
    files = [File(*entry) for entry in walk(arguments.paths)]
    indexed = anyio.run(_index, settings, config.config.storage.reserve_mb, target, files, pruned)
    if isinstance(indexed, RpcError):
        print_error(indexed)
        return 1
    for warning in indexed.warnings:
        print(warning, file=sys.stderr)
    print(
        f"Indexed into {arguments.collection!r}. Documents: {indexed.documents} "
        f"({indexed.replaced} replaced). Chunks: {indexed.chunks}. Skipped: {len(indexed.skipped)}."
    )
    return int(not indexed.documents or any(skip.path in named for skip in indexed.skipped))


def _settings(file: ConfigFile) -> RagSettings:
    if "rag" not in file.config.resources:
        raise file.error(("resources",), 'add "rag": {} to serve what is indexed')
    if cure := file.missing_variable("resources", "rag"):
        raise ConfigError(f"{file.path}: {cure}")
    section = file.config.resources["rag"].config
    settings = file.convert(section, RagSettings, ("resources", "rag", "config"))
    return settings.with_absolute_paths(file.path.parent, file.storage_directory)


async def _index(
    settings: RagSettings, reserve_mb: int, target: Target, files: list[File], pruned: list[str]
) -> Indexed | RpcError:
    async def report(progress: Progress) -> None:
        bar.total = progress.total
        bar.update(progress.done - bar.n)
        if skipped := progress.skipped:
            bar.write(f"Skipped {skipped.path}: {skipped.reason}", file=sys.stderr)

    with tqdm(unit="B", unit_scale=True, leave=False, disable=None) as bar:
        async with open_background() as background:
            engine = Engine(settings, reserve_mb, background.start)
            load = IndexJob(engine, target, {}, report, replace=True)
            try:
                if pruned:
                    for line in await _prune(engine, target, pruned):
                        bar.write(line, file=sys.stderr)
                return await load.run([], files, _read)
            except RpcError as error:
                return error  # raised, it would be wrapped in an exception group


async def _read(path: str) -> AsyncGenerator[bytes, None]:
    async with await anyio.open_file(path, "rb") as file:
        while piece := await file.read(PIECE_BYTES):
            yield piece


async def _prune(engine: Engine, target: Target, folders: list[str]) -> list[str]:
    """Return what to tell the operator."""
    inside = tuple(os.path.join(folder, "") for folder in folders)
    gone, spared = [], set()
    for path in await engine.call(Files(target), list[str]):
        if path.startswith(inside) and (nearest := _nearest_existing(path)) != path:
            if _shows_its_content(nearest):
                gone.append(path)
            else:
                spared.add(nearest)
    if gone:
        await engine.call(Delete(target, gone, None), Deleted)
    return [f"Removed {path}" for path in gone] + [
        f"{folder} is empty or unreadable, and may be unmounted, so its documents were kept. "
        "To prune them, remove it or put a file in it."
        for folder in sorted(spared)
    ]


def _nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _shows_its_content(folder: str) -> bool:
    """Whether what can't be found in it is surely gone. It may have become a file."""
    try:
        with os.scandir(folder) as entries:
            return any(os.path.lexists(entry.path) for entry in entries)
    except OSError as error:
        return isinstance(error, NotADirectoryError)


def _collection(name: str) -> str:
    if name == SESSION:
        raise ArgumentTypeError(f"{SESSION!r} belongs to a socket; choose another name")
    try:
        return str(msgspec.convert(name, Name))
    except msgspec.ValidationError:
        raise ArgumentTypeError(
            "use up to 64 letters, digits, '.', '_' and '-', starting with a letter or a digit"
        ) from None
