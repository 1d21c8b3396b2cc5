"""A workspace backend for Pydantic AI, which derives its file operations from `run`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING

from pydantic_ai.workspaces import (
    CommandResult,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from ..errors import ConnectionFailed, ConnectionLost, OverLimit, Refused, RpcError, ToolError
from ..programs import DEFAULT_MAX_OUTPUT
from ..session import Options, Session, connect
from . import box

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it from Python 3.11

PROVIDER = "towline"


class TowlineWorkspace:
    """A session that opens at first use, with `connect`'s arguments, and lasts until it is closed.

    Args:
        ref: Another one's `ref`, to join its session in place of opening one.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ref: WorkspaceRef | None = None,
        **options: Unpack[Options],
    ) -> None:
        if ref:
            if ref.provider != PROVIDER:
                raise ValueError(f"That workspace belongs to {ref.provider!r}, not to Towline.")
            id, _, replica = ref.id.partition("@")
            options |= {"session": id, "replica": replica or None}
        self._ref, self._connecting = ref, connect(url, token, **options)
        self._opening: asyncio.Task[Session] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> TowlineWorkspace:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def session(self) -> Session:
        """The session, for Towline's other tools."""
        self._opening = self._opening or asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)  # a cancelled caller must not lose the ref

    async def close(self) -> None:
        """End the session, or leave a joined one."""
        if self._opening:
            # In a task of its own, as a cancelled caller would leak a session that is opening.
            self._closing = asyncio.create_task(_close_when_open(self._opening))
            await asyncio.shield(self._closing)

    async def working_dir(self) -> str:
        return str((await self.run("pwd -P", shell=True)).stdout.removesuffix("\n"))

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("A string needs shell=True, and a list of arguments shell=False.")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("`timeout` must be a positive, finite number, or None.")
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        try:
            done = await box.run(await self.session(), argv, env=env, timeout=timeout)
        except OverLimit:
            raise  # another try may succeed
        except (ConnectionLost, ToolError) as error:
            raise WorkspaceUnavailableError(str(error)) from error
        stdout, stderr = box.text(done.stdout), box.text(done.stderr)
        if done.timed_out:
            message = f"The command was stopped after {timeout:g} s."
            raise WorkspaceTimeoutError(message, stdout=stdout, stderr=stderr)
        if done.truncated:
            message = f"The command printed more than {DEFAULT_MAX_OUTPUT:,} bytes."
            raise WorkspaceOutputLimitError(
                message, limit=DEFAULT_MAX_OUTPUT, stdout=stdout, stderr=stderr
            )
        return CommandResult(exit_code=done.exit_code, stdout=stdout, stderr=stderr)

    async def _open(self) -> Session:
        try:
            session = await self._connecting
        except Exception as error:
            self._opening = None  # so that the next use tries again
            if self._ref and isinstance(error, Refused) and error.status == HTTPStatus.NOT_FOUND:
                raise WorkspaceUnavailableError(str(error)) from error
            raise
        id = "@".join(filter(None, [session.id, session._info["replica"]]))
        self._ref = self._ref or WorkspaceRef(provider=PROVIDER, id=id)
        return session


async def _close_when_open(opening: asyncio.Task[Session]) -> None:
    with suppress(ConnectionFailed, RpcError, WorkspaceUnavailableError):  # it never opened
        await (await opening).close()
