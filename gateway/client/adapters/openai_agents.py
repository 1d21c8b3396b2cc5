"""The OpenAI Agents SDK's built-in tools, on a session. `options` go to the SDK's own classes."""

from typing import Any

import agents

from ..session import Session
from .openai import Computer, apply_patch, run_commands

agents.AsyncComputer.register(Computer)


def shell_tool(session: Session, **options: Any) -> agents.ShellTool:
    """The `shell` tool, on the session's main shell."""

    async def execute(request: agents.ShellCommandRequest) -> agents.ShellResult:
        action = request.data.action
        outputs = await run_commands(session, action.commands, action.timeout_ms)
        return agents.ShellResult(
            [
                agents.ShellCommandOutput(
                    each["stdout"], each["stderr"], agents.ShellCallOutcome(**each["outcome"]), text
                )
                for each, text in zip(outputs, action.commands, strict=False)
            ]
        )

    return agents.ShellTool(executor=execute, **options)


def apply_patch_tool(session: Session, **options: Any) -> agents.ApplyPatchTool:
    """The `apply_patch` tool, on the session's files."""
    return agents.ApplyPatchTool(editor=_Editor(session), **options)


def computer_tool(session: Session, **options: Any) -> agents.ComputerTool:
    """The `computer` tool, on the session's desktop."""
    return agents.ComputerTool(computer=Computer(session), **options)


class _Editor:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def update_file(self, operation: agents.ApplyPatchOperation) -> agents.ApplyPatchResult:
        outcome = await apply_patch(
            self._session, operation.type, operation.path, operation.diff, operation.move_to
        )
        return agents.ApplyPatchResult(**outcome)

    create_file = delete_file = update_file
