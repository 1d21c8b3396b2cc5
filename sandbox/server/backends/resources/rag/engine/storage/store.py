"""Where collections are kept, and which of them a name stands for when an owner uses it.

The layout under the configured path is part of what users store. Layout 1 is:

    NAME.lance                  the main token's collections, and the public ones
    owners-1/KEY/NAME.lance     those of any other owner, by `Owner.key`
    tokens-1/KEY/KEY            which token each of those owners is under (see `quota`)

A public collection is one that the operator lists as `read_only` or `shared`. Each session's
`session` collection is in memory.
"""

import difflib
import fcntl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import anyio
import lancedb
import pyarrow as pa
from anyio.abc import TaskGroup
from lancedb import AsyncConnection, AsyncTable

from sandbox.owner import MAIN_OWNER, Owner
from schemas.errors import InvalidParams, NotPermitted, OverLimit, ToolError, Unavailable

from ...protocol import Target
from ...settings import SESSION, RagSettings
from . import lance_errors
from .collection import Collection
from .quota import OWNERS_FOLDER, DiskQuota
from .snapshot import new_copy_cache

_SESSION_CACHE_MIB = 64
_CLOSE_AFTER_SECONDS = 600  # of disuse, as there may be any number of owners
_USE_SESSION = f"The collection {SESSION!r} is yours to write to."


class Location(NamedTuple):
    """One collection, whether or not it exists. The public ones are the main owner's."""

    owner: Owner
    name: str
    session: str | None = None  # only for a `session` collection


class Store:
    """All collections: it finds, opens, creates and drops them, and decides who may."""

    _root: AsyncConnection

    def __init__(self, settings: RagSettings, reserve_mb: int, tasks: TaskGroup) -> None:
        assert settings.path is not None  # `with_absolute_paths` fills it in
        self._settings = settings
        self._path = settings.path
        self._is_local = "://" not in settings.path
        self._quota = DiskQuota(Path(settings.path), settings, reserve_mb)
        self._tasks = tasks
        self._caches = _caches(settings.cache_mib)
        self._open: dict[Location, Collection] = {}
        # A drop waits for its collection's writes, which must not delay any other collection.
        self._opening = WeakValueDictionary[Location, anyio.Lock]()
        self._creating = anyio.Lock()
        self._copies = new_copy_cache()

    @classmethod
    async def connect(cls, settings: RagSettings, reserve_mb: int, tasks: TaskGroup) -> "Store":
        store = cls(settings, reserve_mb, tasks)
        path = store._path
        try:
            if store._is_local:
                await anyio.Path(path).mkdir(mode=0o700, parents=True, exist_ok=True)
            store._root = await store._connect(path)
            await store._tables(MAIN_OWNER)
        except (OSError, RuntimeError, ValueError) as error:
            cause = f"{path}: {error}"
            for secret in (*settings.storage_options.values(), urlsplit(path).password):
                cause = cause.replace(secret, "***") if secret and len(secret) > 5 else cause
            raise Unavailable(
                f"The collections can't be opened at {cause}. Set resources.rag.config.path to a "
                "folder or an object store that the gateway may use."
            ) from None
        return store

    # What an owner sees and may do

    async def locate(self, target: Target) -> Location:
        """The collection that `target` names. Every request goes through here."""
        owner, name = target.owner, target.collection
        if name.endswith("\n"):  # which the `$` in the pattern of names lets through
            raise InvalidParams("A collection's name can't hold a line break.")
        if name == SESSION:
            return Location(owner, name, target.session)
        own = Location(owner, name)
        # One that the owner had before its name became public stays in reach, and private.
        if owner == MAIN_OWNER or not self._is_public(name) or await self.find(own):
            return own
        return Location(MAIN_OWNER, name)

    async def names(self, owner: Owner) -> list[str]:
        """The stored collections that `owner` sees."""
        names = set(await self._tables(owner))
        if owner != MAIN_OWNER:
            names.update(filter(self._is_public, await self._tables(MAIN_OWNER)))
        return sorted(names)

    async def missing(self, target: Target) -> ToolError:
        name = target.collection
        close = difflib.get_close_matches(name, await self.names(target.owner), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "rag:collections lists those there are."
        return ToolError(f"There is no collection {name!r}. {hint}")

    def is_public(self, location: Location) -> bool:
        return location.owner == MAIN_OWNER and self._is_public(location.name)

    def is_read_only(self, location: Location) -> bool:
        return location.owner == MAIN_OWNER and self._settings.is_read_only(location.name)

    async def locate_writable(self, target: Target) -> Location:
        """The collection that `target` names, if its caller may write to it."""
        location = await self.locate(target)
        if target.session is None:  # the operator
            if location.owner != target.owner:
                raise InvalidParams(
                    f"Collection {location.name!r} is read_only or shared, so it belongs to "
                    "no one owner. Leave out --token and --owner, or choose another name."
                )
        elif self.is_read_only(location):
            raise NotPermitted(
                f"Collection {location.name!r} is read-only (resources.rag.config.read_only). "
                + _USE_SESSION
            )
        elif location.name != SESSION:
            location.owner.require_storage(_USE_SESSION)
        return location

    async def check_disk(self, location: Location, writer: Owner) -> None:
        """Raise OverLimit if the disk has no room for `writer` to add to a collection."""
        if self._is_local and location.name != SESSION:
            await anyio.to_thread.run_sync(self._quota.check, location.owner, writer)

    async def record_size(self, location: Location) -> None:
        """Count a collection that has changed towards the limits."""
        if self._is_local and location.name != SESSION:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._quota.record, location.owner)

    def _is_public(self, name: str) -> bool:
        return self._settings.is_read_only(name) or self._settings.is_shared(name)

    # Opening, creating and dropping

    async def drop(self, location: Location) -> None:
        async with self._opening.setdefault(location, anyio.Lock()):
            collection = self._forget(location)
            if collection is None or location.name == SESSION:
                return
            with anyio.CancelScope(shield=True):
                await collection.drop()
                if self._is_local and location.owner != MAIN_OWNER:
                    async with self._creation_lock():
                        with suppress(OSError):  # the owner has other collections
                            await anyio.Path(self._folder(location.owner)).rmdir()
                        await self.record_size(location)

    async def find(self, location: Location, create: pa.Schema | None = None) -> Collection | None:
        """The open collection. A missing one is made with the schema `create`, or else is None."""
        if known := self._open.get(location):
            known.last_used = anyio.current_time()
            if not await known.is_gone():
                return known
            if self._open.get(location) is known:
                self._forget(location)
        async with self._opening.setdefault(location, anyio.Lock()):
            with anyio.CancelScope(shield=True):
                if location not in self._open and (opened := await self._load(location, create)):
                    self._close_unused()
                    self._open[location] = opened
                    if not self.is_read_only(location):  # only the operator may rewrite those
                        await opened.maintenance.resume()
                    self._tasks.start_soon(opened.maintenance.run)
            return self._open.get(location)

    async def _load(self, location: Location, create: pa.Schema | None) -> Collection | None:
        if location.name == SESSION:
            if create is None:
                return None
            # Each connection has its own memory. Caches are keyed by name, so they aren't shared.
            db = await lancedb.connect_async("memory://", session=_caches(_SESSION_CACHE_MIB))
            table = await db.create_table(SESSION, schema=create)
            return await Collection.open(db, table, self._copies)
        if existing := await self._existing_database(location.owner):
            try:
                table = await existing.open_table(location.name)
            except ValueError as error:
                if not lance_errors.is_missing(error):
                    raise
            else:
                return await Collection.open(existing, table, self._copies)
        if create is None:
            return None
        return await Collection.open(*await self._create(location, create), self._copies)

    async def _create(
        self, location: Location, schema: pa.Schema
    ) -> tuple[AsyncConnection, AsyncTable]:
        async with self._creation_lock():
            await self._check_count(location)
            db = await self._database(location.owner)
            try:
                return db, await db.create_table(location.name, schema=schema)
            except (RuntimeError, ValueError) as error:
                if not lance_errors.is_lost_race(error):
                    raise
                return db, await db.open_table(location.name)  # another process got there first

    async def _check_count(self, location: Location) -> None:
        """Enforce `max_collections`, for each owner and for the public collections together."""
        public = self.is_public(location)
        names = await self._tables(location.owner)
        count = sum(self.is_public(Location(location.owner, name)) == public for name in names)
        if count >= self._settings.max_collections:
            whose = f"There are {count} shared" if public else f"You have {count}"
            raise OverLimit(
                f"{whose} collections, the most that max_collections allows. "
                "Drop one with rag:delete, or use one that exists."
            )

    @asynccontextmanager
    async def _creation_lock(self) -> AsyncIterator[None]:
        """A lock across processes, as LanceDB may let one overwrite a table that another makes."""
        async with self._creating:
            if not self._is_local:
                yield
                return
            async with await anyio.open_file(f"{self._path}/.creating", "a") as lock:
                await anyio.to_thread.run_sync(fcntl.flock, lock.wrapped, fcntl.LOCK_EX)
                yield

    def _close_unused(self) -> None:
        cutoff = anyio.current_time() - _CLOSE_AFTER_SECONDS
        for location, collection in list(self._open.items()):
            if location.name != SESSION and collection.last_used < cutoff and collection.is_idle:
                self._forget(location)

    def _forget(self, location: Location) -> Collection | None:
        if collection := self._open.pop(location, None):
            collection.close()
        return collection

    # Each owner's folder is a LanceDB database

    def _folder(self, owner: Owner) -> str:
        # A URI may end with options.
        base, mark, options = (self._path, "", "") if self._is_local else self._path.partition("?")
        return f"{base.rstrip('/')}/{OWNERS_FOLDER}/{owner.key}{mark}{options}"

    async def _tables(self, owner: Owner) -> list[str]:
        db = await self._existing_database(owner)
        return [name async for name in db.list_tables()] if db else []

    async def _existing_database(self, owner: Owner) -> AsyncConnection | None:
        """The owner's database, or None if it has none: connecting would make its folder."""
        if owner.anonymous:
            return None
        has_folder = self._is_local and owner != MAIN_OWNER
        if has_folder and not await anyio.Path(self._folder(owner)).exists():
            return None
        return await self._database(owner)

    async def _database(self, owner: Owner) -> AsyncConnection:
        return self._root if owner == MAIN_OWNER else await self._connect(self._folder(owner))

    async def _connect(self, uri: str) -> AsyncConnection:
        return await lancedb.connect_async(
            uri,
            session=self._caches,
            storage_options=self._settings.storage_options or None,
            read_consistency_interval=timedelta(0),  # see what other processes write, at once
        )


def _caches(mib: int) -> lancedb.Session:
    """Caches of a set size. LanceDB's default is gigabytes, which old versions' indexes fill."""
    return lancedb.Session(index_cache_size_bytes=mib << 20, metadata_cache_size_bytes=mib << 17)
