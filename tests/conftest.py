"""Fixtures that every area shares. Override `config` in a module or folder to serve other tools."""

import pytest
from hypothesis import HealthCheck, settings

from tests import tracebacks
from tests.harness import run_gateway

pytest.register_assert_rewrite("tests.sandbox.providers.suite")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "expect_traceback(*patterns): the gateway may log tracebacks that match these"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    marks = item.iter_markers("expect_traceback")
    tracebacks.expected[:] = [pattern for mark in marks for pattern in mark.args]


@pytest.fixture(autouse=True)
def no_unexpected_traceback():
    """Check the gateways that outlive a test, once its own fixtures have closed their sessions."""
    yield
    for log in tracebacks.watched:
        log.check(wait_for_cleanup=True)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}}}


@pytest.fixture(scope="module")
def gateway(config, tmp_path_factory):
    with run_gateway(tmp_path_factory.mktemp("gateway"), config) as running:
        yield running


@pytest.fixture
def client(gateway):
    with gateway.connect() as connected:
        yield connected
