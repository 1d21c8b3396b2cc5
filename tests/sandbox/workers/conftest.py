import pytest


@pytest.fixture(scope="module")
def config():
    return {"plugins": ["tests.sandbox.workers.jobs"], "box": {"spares": 0}, "resources": {}}
