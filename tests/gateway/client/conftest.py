import pytest

from tests.gateway.sample import sample_config


@pytest.fixture(scope="module")
def config():
    config = sample_config(replay_buffer_bytes=100_000)
    config["resources"] |= {"file": {}, "code": {}}
    return config


@pytest.fixture
def url(gateway):
    return f"{gateway.url}/?token={gateway.token}"
