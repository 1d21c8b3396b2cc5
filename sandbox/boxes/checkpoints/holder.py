"""One session's use of the store: the checkpoints that it makes and finds, and its workspace."""

import re
import secrets
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from sandbox.boxes.checkpoints.locks import Holds
from sandbox.boxes.checkpoints.records import Checkpoint, Files, OwnerFolder, name_key
from sandbox.boxes.checkpoints.store import Store
from sandbox.boxes.checkpoints.workspace import Workspace, WorkspaceInfo, list_workspaces
from sandbox.boxes.disk.durability import sync
from sandbox.owner import Owner
from schemas.errors import InvalidParams

if TYPE_CHECKING:
    from sandbox.boxes.box import SessionBox

#: A named checkpoint's id begins with its name's key, so either one leads to its record.
_ID = re.compile(r"cp_([0-9a-f]{16})[0-9a-f]{16}")


class Holder:
    """What one session keeps from being collected. It reaches only what its owner has stored."""

    _folder: OwnerFolder

    def __init__(self, store: Store, owner: Owner) -> None:
        self._store, self._owner = store, owner
        #: By id. One that it found stays held though it is deleted, as a box may yet start from it.
        self._made: dict[str, Holds] = {}
        self._found: dict[str, Holds] = {}
        self._staged: dict[Path, Holds] = {}
        self._workspaces: list[Workspace] = []

    async def close(self) -> None:
        """Let go of everything, once the session's box has been destroyed."""
        while self._workspaces:
            await self._workspaces.pop().release()
        for id in [*self._made, *self._found]:
            self._let_go(id)
        while self._staged:
            self._staged.popitem()[1].drop()

    async def staging(self) -> Path:
        """A new directory to fill and then give to `save`."""
        folder = await self._open()
        holds = self._store.holds(folder)
        try:
            with self._store.translate_errors():
                path = await self._store.new_item(folder, holds) / "attachments"
                await anyio.Path(path).mkdir(parents=True)
        except BaseException:
            holds.drop()
            raise
        self._staged[path] = holds
        return path

    async def save(
        self, box: "SessionBox", name: str | None, state: bytes, attachments: Path | None = None
    ) -> Checkpoint:
        """Make a checkpoint of a box's files, and hold it. A named one is then safe on disk.

        Args:
            state: The rest of the session, which the store doesn't look into.
            attachments: More of that, as files in a directory from `staging`.
        """
        store, folder = self._store, await self._open()
        work = self._staged.pop(attachments) if attachments else store.holds(folder)
        try:
            with store.translate_errors():
                if name is not None:
                    await self._check_name(name)
                files = await self._files_of(box, work)
                item = attachments.parent if attachments else await store.new_item(folder, work)
                if name is not None:
                    await store.make_durable(folder, files)
                    if box.running:
                        await box.running.files.keep_latest()
                checkpoint = await anyio.to_thread.run_sync(self._write, item, name, files, state)
            await self._hold(checkpoint, self._made)
        except BaseException:
            store.collect_soon(folder)  # all, as `work` has not the names of what was finished
            raise
        finally:
            work.drop()
        return checkpoint

    async def find(self, reference: str) -> Checkpoint:
        """Look a checkpoint up by its id or name, and hold it."""
        await self._open()
        checkpoint = await self._look_up(reference)
        await self._hold(checkpoint, self._found)
        if checkpoint.name is not None and await self._look_up(reference) != checkpoint:
            raise _unknown(reference)  # it was deleted before we held it
        return checkpoint

    async def release(self, checkpoint: Checkpoint) -> None:
        """Stop holding a checkpoint because it was found. No box may be yet to start from it."""
        if holds := self._found.pop(checkpoint.id, None):
            holds.drop()
            if checkpoint.id not in self._made:
                self._let_go(checkpoint.id)

    async def read_state(self, checkpoint: Checkpoint) -> bytes:
        with self._store.translate_errors():
            return await anyio.Path(self._folder.items / checkpoint.state / "state").read_bytes()

    def attachments(self, checkpoint: Checkpoint) -> Path:
        return self._folder.items / checkpoint.state / "attachments"

    async def checkpoints(self) -> list[Checkpoint]:
        folder = await self._open()
        with self._store.translate_errors():
            named = await anyio.to_thread.run_sync(folder.read_all, Checkpoint)
        return named + [each for each, _ in self._held.values() if each.name is None]

    async def delete(self, reference: str) -> None:
        """Delete a checkpoint. Its forks go on, and keep its layers until they end."""
        folder = await self._open()
        checkpoint = await self._look_up(reference)
        if checkpoint.name is not None:
            with self._store.translate_errors():
                await anyio.to_thread.run_sync(folder.remove, Checkpoint, name_key(checkpoint.name))
        _, holders = self._held.pop(checkpoint.id, (None, ()))
        for holder in holders:
            if holds := holder._made.pop(checkpoint.id, None):
                holds.drop()
        await self._store.collect(folder, checkpoint.items)

    async def open_workspace(
        self, name: str, label: str, start_from: Checkpoint | None = None
    ) -> Workspace:
        """Hold a workspace, making it if it is new. Raises WorkspaceBusy.

        Args:
            label: Whom others are told that it is held by.
            start_from: What a new one begins with.
        """
        self._owner.require_storage()
        workspace = Workspace(self._store, await self._open(), name)
        await workspace.open(label, start_from)
        self._workspaces = [*(each for each in self._workspaces if each.is_held), workspace]
        return workspace

    async def workspaces(self) -> list[WorkspaceInfo]:
        return await list_workspaces(self._store, await self._open())

    async def delete_workspace(self, name: str) -> None:
        """Raises WorkspaceBusy if a session holds it."""
        await Workspace(self._store, await self._open(), name).delete()

    @property
    def _held(self) -> dict[str, tuple[Checkpoint, set["Holder"]]]:
        return self._store.held.get(self._owner, {})

    async def _open(self) -> OwnerFolder:
        if not hasattr(self, "_folder"):
            self._folder = await self._store.folder(self._owner)
        return self._folder

    async def _check_name(self, name: str) -> None:
        self._owner.require_storage()
        if _ID.fullmatch(name):
            raise InvalidParams("A checkpoint's name can't look like an id.")
        if await anyio.to_thread.run_sync(self._folder.read, Checkpoint, name_key(name)):
            raise _taken(name)

    async def _files_of(self, box: "SessionBox", holds: Holds) -> Files | None:
        if box.started or box.options.image or isinstance(box.origin, Workspace):
            running = await box.start()
            return await running.files.capture(self._folder, holds)
        return box.origin.files if box.origin else None

    def _write(self, path: Path, name: str | None, files: Files | None, state: bytes) -> Checkpoint:
        folder, item = self._folder, path.name
        path.mkdir(parents=True, exist_ok=True)
        id = f"cp_{secrets.token_hex(8) if name is None else name_key(name)}{secrets.token_hex(8)}"
        (path / "state").write_bytes(state)
        folder.note_image(item, files, f"the checkpoint {name or id}")
        contents = list(path.rglob("*"))
        size = sum(each.stat().st_size for each in contents)
        if name is not None:
            sync(*contents, path)
        item = self._store.finish_item(folder, item, size)
        checkpoint = Checkpoint(id=id, name=name, created=time.time(), files=files, state=item)
        if name is not None:
            try:
                folder.write(checkpoint, name_key(name), via=item, replace=False)
            except FileExistsError:
                raise _taken(name) from None
        return checkpoint

    async def _look_up(self, reference: str) -> Checkpoint:
        if (held := self._held.get(reference)) and held[0].name is None:
            return held[0]
        key = match[1] if (match := _ID.fullmatch(reference)) else name_key(reference)
        with self._store.translate_errors():
            found = await anyio.to_thread.run_sync(partial(self._folder.read, Checkpoint, key))
        if found is None or reference not in (found.id, found.name):
            raise _unknown(reference)
        return found

    async def _hold(self, checkpoint: Checkpoint, among: dict[str, Holds]) -> None:
        held = self._store.held.setdefault(self._owner, {})
        held.setdefault(checkpoint.id, (checkpoint, set()))[1].add(self)
        if checkpoint.id not in among:
            among[checkpoint.id] = self._store.holds(self._folder)
            await among[checkpoint.id].add(checkpoint.items)

    def _let_go(self, id: str) -> None:
        for among in self._made, self._found:
            if holds := among.pop(id, None):
                holds.drop()
        if held := self._held.get(id):
            held[1].discard(self)
            if not held[1]:
                del self._held[id]
        if not self._held:
            self._store.held.pop(self._owner, None)


def _unknown(reference: str) -> InvalidParams:
    return InvalidParams(
        f"There is no checkpoint {reference[:200]!r}. One without a name goes when its session "
        "and its forks have ended. checkpoint:list shows those that there are."
    )


def _taken(name: str) -> InvalidParams:
    return InvalidParams(
        f"There is already a checkpoint named {name[:200]!r}. Delete it, or choose another name."
    )
