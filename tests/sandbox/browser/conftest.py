import tempfile
from pathlib import Path

import pytest

from tests.rigs.chromium import browser_config, serve_site


@pytest.fixture(scope="module")
def config():
    return browser_config(element_timeout=30)


@pytest.fixture(scope="module")
def site():
    with serve_site() as serving:
        yield serving


@pytest.fixture
def open_path():
    """Like `tmp_path`, but other users can reach it."""
    with tempfile.TemporaryDirectory(prefix="towline-test-") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture
def show(client, site):
    """Open some HTML in the client's browser, and return the result."""
    return lambda html, **params: client.call("browser:navigate", url=site.add(html), **params)


@pytest.fixture
def js(client):
    return lambda code, **params: client.call("browser:evaluate", expression=code, **params)[
        "value"
    ]
