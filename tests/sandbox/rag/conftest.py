import itertools

import pytest

from tests.sandbox.rag.helpers import serving

_numbers = itertools.count()


@pytest.fixture(scope="module")
def config():
    return serving()


@pytest.fixture
def collection():
    """The name of a stored collection that no other test uses."""
    return f"test-{next(_numbers)}"
