import pytest

from tests.rigs import needs
from tests.sandbox.providers.suite import ProviderSuite


class TestBubblewrap(ProviderSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls):
        needs.program("bwrap", "bubblewrap")
        return {"provider": "bubblewrap"}
