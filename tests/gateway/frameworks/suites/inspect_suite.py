"""Inspect's checks. They need a default user that isn't root, and root on request."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from towline.adapters.inspect_ai import TowlineSandbox

DOCKERFILE = "FROM python:3.13-slim\nRUN useradd -m app\nUSER app\nWORKDIR /home/app\n"


@pytest.fixture
async def sandbox_env(tmp_path):
    (file := tmp_path / "Dockerfile").write_text(DOCKERFILE)
    environments = await TowlineSandbox.sample_init("checks", str(file), {})
    yield environments["default"]
    await TowlineSandbox.sample_cleanup("checks", str(file), environments, False)
