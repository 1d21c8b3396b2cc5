"""The docker provider, through Podman's Docker-compatible socket."""

import pytest

from tests.harness import run_gateway
from tests.rigs.dockerd import podman
from tests.sandbox.providers.suite import SMALL_LIMITS, ProviderSuite, assert_small_limits_hold
from tests.sandbox.providers.test_docker import containers, docker_box

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    with podman() as engine:
        yield engine


class TestPodman(ProviderSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls, engine):
        return docker_box(engine)

    @pytest.fixture
    def places(self, engine):
        return lambda: containers(engine)


def test_a_box_is_confined_and_limited_and_owns_its_directories(engine, tmp_path):
    box = docker_box(engine, {"limits": SMALL_LIMITS}, user="nobody")
    with (
        run_gateway(tmp_path, {"box": box, "resources": {"bash": {}}}) as gateway,
        gateway.connect() as client,
    ):
        status = client.sh("cat /proc/self/status")
        assert "CapBnd:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
        assert client.sh("stat -c %U /workspace ~") == "nobody\n" * 2
        assert_small_limits_hold(client)
