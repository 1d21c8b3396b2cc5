import base64

import pytest


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}}}


class Disk:
    """Exact bytes in and out of a box, through the shell and so not through the tools on trial."""

    def __init__(self, client):
        self._client = client

    def __setitem__(self, path, data):
        self._client.sh(
            f"mkdir -p \"$(dirname '{path}')\"; base64 -d > '{path}'",
            stdin=base64.b64encode(data).decode(),
        )

    def __getitem__(self, path):
        return base64.b64decode(self._client.sh(f"base64 -w0 '{path}'"))


@pytest.fixture
def disk(client):
    return Disk(client)
