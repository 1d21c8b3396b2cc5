"""A session's way to its owner's checkpoints and workspaces."""

import hashlib
import os
from functools import cached_property
from pathlib import Path

import anyio

from sandbox.boxes.box import SessionBox
from sandbox.boxes.checkpoints import Checkpoint, Holder, Workspace
from sandbox.boxes.manager import BoxManager
from sandbox.boxes.options import BoxOptions
from sandbox.owner import Owner
from sandbox.server.core.saved_state import FORMAT, SavedResource, SavedSession
from schemas.errors import ToolError

#: A larger state is an attachment: read only when it is needed, and shared while it is unchanged.
_INLINE_BYTES = 64 * 1024

Loaded = tuple[Checkpoint, SavedSession]


class SessionStorage:
    """The checkpoints and the workspace that a session holds. It outlasts `session:reset`."""

    def __init__(self, boxes: BoxManager, owner: Owner) -> None:
        self.workspace: Workspace | None = None
        self._boxes, self._owner = boxes, owner
        self._origins: dict[str, Loaded] = {}
        self._restored: Checkpoint | None = None
        #: The attachments of the checkpoints that are held, by their SHA-256.
        self._attachments: dict[str, Path] = {}

    @cached_property
    def holder(self) -> Holder:
        return self._boxes.store.holder(self._owner)

    async def close(self) -> None:
        """Let go of everything, once the session's box has been destroyed."""
        if "holder" in vars(self):
            await self.holder.close()
        self.workspace = None

    async def load(self, reference: str) -> Loaded:
        """Find a checkpoint by its id or name, and hold it."""
        checkpoint = await self.holder.find(reference)
        saved = SavedSession.decode(await self.holder.read_state(checkpoint))
        self._attachments |= self._attachments_of(checkpoint, saved)
        return checkpoint, saved

    async def load_origin(self, reference: str) -> Loaded:
        """Like `load`, and after a reset the same checkpoint, though its name may have gone."""
        if reference not in self._origins:
            self._origins[reference] = await self.load(reference)
        self._attachments |= self._attachments_of(*self._origins[reference])
        return self._origins[reference]

    async def note_restored(self, checkpoint: Checkpoint) -> None:
        """Let go of the checkpoint that was restored before, so that deleting it frees its room."""
        previous, self._restored = self._restored, checkpoint
        needed = {checkpoint.id, *(origin.id for origin, _ in self._origins.values())}
        if previous and previous.id not in needed:
            await self.holder.release(previous)

    async def use_workspace(
        self, name: str | None, session_id: str, start_from: Checkpoint | None
    ) -> None:
        """Hold this workspace, or none, in place of any other. No box may be running."""
        if self.workspace and self.workspace.name != name:
            await self.workspace.release()
            self.workspace = None
        if name and not self.workspace:
            self.workspace = await self.holder.open_workspace(name, session_id, start_from)

    async def save(
        self,
        box: SessionBox,
        name: str | None,
        box_options: BoxOptions,
        resources: dict[str, SavedResource],
    ) -> Checkpoint:
        staging = None
        if any(each.attachment or len(each.state) > _INLINE_BYTES for each in resources.values()):
            staging = await self.holder.staging()
            resources = await anyio.to_thread.run_sync(self._attach, resources, staging)
        saved = SavedSession(FORMAT, box_options, resources)
        checkpoint = await self.holder.save(box, name, saved.encode(), staging)
        # Those of loaded checkpoints are preferred: they stay even if the checkpoint is deleted.
        self._attachments = self._attachments_of(checkpoint, saved) | self._attachments
        return checkpoint

    async def read_state(self, saved: SavedResource) -> bytes:
        if saved.attachment is None:
            return saved.state
        return await anyio.Path(self._attachments[saved.attachment]).read_bytes()

    def _attachments_of(self, checkpoint: Checkpoint, saved: SavedSession) -> dict[str, Path]:
        folder = self.holder.attachments(checkpoint)
        digests = (resource.attachment for resource in saved.resources.values())
        return {digest: folder / digest for digest in digests if digest}

    def _attach(
        self, resources: dict[str, SavedResource], staging: Path
    ) -> dict[str, SavedResource]:
        """Move the large states to files, or link those that an earlier checkpoint has."""
        attached = dict(resources)
        for name, resource in resources.items():
            if not resource.attachment and len(resource.state) <= _INLINE_BYTES:
                continue
            digest = resource.attachment or hashlib.sha256(resource.state).hexdigest()
            attached[name] = SavedResource(resource.options, attachment=digest)
            try:
                self._place(digest, resource.state, staging / digest)
            except OSError as error:
                raise ToolError(
                    f"No checkpoint was made, as the state of {name} could not be stored: "
                    f"{error.strerror}."
                ) from None
        return attached

    def _place(self, digest: str, state: bytes, path: Path) -> None:
        if path.exists():  # another resource has the same state
            return
        earlier = self._attachments.get(digest)
        if earlier and (not state or earlier.exists()):
            os.link(earlier, path)
        else:
            path.write_bytes(state)
