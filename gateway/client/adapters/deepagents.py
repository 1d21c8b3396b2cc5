"""A sandbox backend for deepagents."""

import posixpath
from collections.abc import Callable, Coroutine
from typing import Any

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ..sync import SyncSession
from . import box

MAX_OUTPUT_BYTES = 16 * 1024 * 1024
_ERROR_CODES: dict[type[OSError], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class TowlineSandbox(BaseSandbox):
    """A session's box, which needs `python3`. Whoever opened the session closes it.

    Args:
        timeout: Seconds for a command that is given none. With 0 there is no limit.
    """

    def __init__(self, session: SyncSession, *, timeout: int = 120) -> None:
        self.session, self._timeout = session, timeout

    @property
    def id(self) -> str:
        return self.session.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        timeout = self._timeout if timeout is None else timeout
        # The inner shell has one stream for both outputs, so they keep their order.
        argv = ["bash", "-c", 'exec "$BASH" -c "$1" bash 2>&1', "bash", command]
        done = self.session.run(box.run, argv, timeout=timeout or None, max_output=MAX_OUTPUT_BYTES)
        output = box.text(done.stdout + done.stderr)
        if done.timed_out:
            output += f"\nThe command was stopped after {timeout} s."
        return ExecuteResponse(output, done.exit_code, done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [
            FileUploadResponse(path, self._transfer(box.write_file, path, data)[1])
            for path, data in files
        ]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [FileDownloadResponse(path, *self._transfer(box.read_file, path)) for path in paths]

    def _transfer(
        self, function: Callable[..., Coroutine[Any, Any, bytes | None]], path: str, *data: bytes
    ) -> tuple[bytes | None, Any]:
        """Return its result or deepagents' word for its failure, so that a batch can go on."""
        if not posixpath.isabs(path):
            return None, "invalid_path"
        try:
            return self.session.run(function, path, *data), None
        except ConnectionError:
            raise
        except OSError as error:
            return None, _ERROR_CODES.get(type(error), error.strerror)
