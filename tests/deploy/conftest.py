import pytest

from tests.rigs.kubernetes.cluster import running_cluster


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster
