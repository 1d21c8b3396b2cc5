import pytest

from tests.gateway.sample import sample_config


@pytest.fixture(scope="module")
def config():
    tokens = {"narrow": {"token": "narrow-token", "tools": ["file:*"], "max_sessions": 1}}
    config = sample_config(
        tokens=tokens, audit_log="audit.jsonl", max_frame_bytes=2_000_000, max_frame_values=10_000
    )
    config["resources"] |= {"file": {}}
    return config
