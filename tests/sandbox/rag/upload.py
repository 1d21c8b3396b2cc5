"""A backend that puts a test's files into the session's box."""

from pathlib import PurePosixPath

from sandbox.server.backends import Backend
from sandbox.server.core.decorators import tool


class Upload(Backend):
    name = "upload"

    @tool("upload:write")
    async def write(self, path: str, data: bytes, box):
        await box.run(["mkdir", "-p", str(PurePosixPath(path).parent)])
        await box.write_file(path, data)

    @tool("upload:shell")
    async def shell(self, command: str, box):
        assert (await box.run(["bash", "-ec", command])).exit_code == 0
