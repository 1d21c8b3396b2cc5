"""Pydantic AI's checks, with every optional rule that has a fixture turned on."""

from contextlib import AsyncExitStack

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from towline.adapters.pydantic_ai import TowlineWorkspace


class TestTowline(WorkspaceBackendSuite):
    @pytest.fixture
    async def fresh_backend(self):
        async with AsyncExitStack() as stack:
            yield lambda **options: stack.push_async_exit(TowlineWorkspace(**options))

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self, fresh_backend):
        return lambda ref: fresh_backend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return TowlineWorkspace.close
