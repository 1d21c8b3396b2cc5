"""The `bash:*` tools."""

from typing import Annotated, Any

from msgspec import Meta

from sandbox.server.backends import Backend, Box, Emit
from sandbox.server.backends.resources.bash.shells import RunResult, Shells
from sandbox.server.core.decorators import tool
from sandbox.text import RESULT_CHARS, ResultChars
from schemas.section import Section, Timeout


class BashSettings(Section, frozen=True):
    default_timeout: Timeout = 120
    result_chars: ResultChars = RESULT_CHARS


class BashBackend(Backend):
    name, description, version = "bash", "Persistent shells in the session's box", "1.0"
    Settings = BashSettings
    needs_box = True
    settings: BashSettings

    async def initialize(self, worker_id: str, config: dict[str, Any], box: Box) -> dict[str, Any]:
        return {
            "shells": Shells(box, self.settings.result_chars),
            "lease": await box.open("shell.keep"),
        }

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        session_info["lease"].close()

    @tool("bash:run", concurrent=True)
    async def run(
        self,
        command: str,
        timeout: Timeout | None = None,
        stdin: str | None = None,
        shell: Annotated[str, Meta(min_length=1, max_length=64)] = "main",
        stream: bool = True,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> RunResult:
        """Run a command in a persistent bash, and return its output and exit code.

        The directory, variables and functions carry over to the next command. There is no
        terminal, and stdin is empty unless given. Long output is cut to its head and tail.

        Args:
            command: What to run, as for `bash -c`. It may have many lines.
            timeout: Seconds until the command's processes are killed, by default 120. The shell
                and earlier background jobs live on.
            stdin: Text for the command to read.
            shell: Which shell to use. Each has its own state, and they run side by side.
            stream: Whether to send `stdout` and `stderr` events as the output comes.
        """
        shells: Shells = session_info["shells"]
        timeout = timeout or self.settings.default_timeout
        return await shells.run(shell, command, stdin, timeout, emit if stream else None)
