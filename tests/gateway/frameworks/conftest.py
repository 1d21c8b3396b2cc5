import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.rigs import frameworks, images
from tests.sandbox.images.hosts import Host


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """The address, for a box, of a server on loopback that answers `online`."""
    (folder := tmp_path_factory.mktemp("site")).joinpath("index.html").write_text("online")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"host.internal:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="package")
def debian_gateway(tmp_path_factory, site):
    """A gateway that has Debian as `python:3.13-slim`, the image of the manual's examples."""
    box = {"network": {"mode": "allowlist", "allow": [site]}, "env": {"SITE": site}}
    host = Host(tmp_path_factory.mktemp("gateway"), box=box)
    host.image("import", images.debian_for_tasks(), "python:3.13-slim")
    with host.serving() as gateway:
        yield gateway


@pytest.fixture(scope="package")
def installed(tmp_path_factory):
    return functools.cache(lambda extra: frameworks.install(extra, tmp_path_factory.mktemp(extra)))


@pytest.fixture
def run(installed, debian_gateway, tmp_path):
    """Run a program of a framework's environment in `tmp_path`, and return its output."""

    def run(extra, *command, code=0, **env):
        env["TOWLINE_URL"] = debian_gateway.url
        status, output = installed(extra).run(*command, cwd=tmp_path, **env)
        assert status == code, output[-20_000:]
        return output

    return run
