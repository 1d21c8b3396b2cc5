"""The `code:*` tools."""

from typing import Annotated, Any

import anyio
from msgspec import Meta

from sandbox.content.text import RESULT_CHARS
from sandbox.server.backends import NOT_FOR_MODELS, Backend, Box, Emit, Section, Timeout, tool
from sandbox.server.backends.resources.code_executor.interpreter import Interpreter
from sandbox.server.backends.resources.code_executor.languages import Language, load_launchers
from sandbox.server.backends.resources.code_executor.result_builder import CodeResult, ResultBuilder


class CodeSettings(Section, frozen=True):
    """The operator's settings, under `resources.code.config`."""

    default_timeout: Timeout = 120
    #: At the upper bound, three such texts leave room for images even if JSON escapes them whole.
    result_chars: Annotated[int, Meta(ge=100, le=40_000)] = RESULT_CHARS


class CodeBackend(Backend):
    """Gives each session one interpreter for each language."""

    name, description, version = "code", "Python and JavaScript in the session's box", "1.0"
    Settings = CodeSettings
    needs_box = True
    settings: CodeSettings

    async def warmup(self) -> None:
        self._launchers = await anyio.to_thread.run_sync(load_launchers)

    async def initialize(self, worker_id: str, config: dict[str, Any], box: Box) -> dict[str, Any]:
        return {name: Interpreter(box, launcher) for name, launcher in self._launchers.items()}

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        for interpreter in session_info.values():
            interpreter.close()

    async def checkpoint(
        self, worker_id: str, session_info: dict[str, Any], not_saved: list[str]
    ) -> None:
        running = (name for name, interpreter in session_info.items() if interpreter.is_running)
        not_saved += (f"the variables and imports of {name} cells" for name in running)

    @tool("code:run", concurrent=True)
    async def run(
        self,
        code: str,
        language: Language = "python",
        timeout: Timeout | None = None,
        stream: Annotated[bool, NOT_FOR_MODELS] = True,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> CodeResult:
        """Run code as a notebook's cell, and return its output and its last expression's value.

        Variables carry over, unless `restarted` is true. `await` works at the top level. Plots and
        images come back as images. Python has `display()`, `!cmd`, `%pip` and the usual magics. It
        shares the shell's files, and what `pip install` or `npm install` put there.

        Args:
            timeout: Seconds until it is interrupted, by default 120.
            stream: Whether to send `stdout`, `stderr` and `image` events as they come.
        """
        interpreter: Interpreter = session_info[language]
        builder = ResultBuilder(emit, stream, self.settings.result_chars)
        return await interpreter.run(code, timeout or self.settings.default_timeout, builder)

    @tool("code:reset", concurrent=True)
    async def reset(
        self, language: Language | None = None, *, session_info: dict[str, Any]
    ) -> dict[str, Any]:
        """Forget all variables and imports, and end the processes that the code started.

        Use it after editing an imported module, or activating a virtual environment in the shell.

        Args:
            language: By default, both.
        """
        async with anyio.create_task_group() as tasks:
            for name in [language] if language else session_info:
                tasks.start_soon(session_info[name].reset)
        return {}
