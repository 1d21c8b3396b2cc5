"""LangChain's checks, of our backend and of deepagents' own."""

from pathlib import Path

import pytest
from deepagents.backends import LocalShellBackend
from langchain_tests import integration_tests
from towline import connect_sync
from towline.adapters.deepagents import TowlineSandbox


class TestTowline(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with connect_sync() as session:
            yield TowlineSandbox(session)


class TestReference(integration_tests.SandboxIntegrationTests):
    sandbox_root_dir = str(Path("reference").absolute())

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        return LocalShellBackend(virtual_mode=False)
