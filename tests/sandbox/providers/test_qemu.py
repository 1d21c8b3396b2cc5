import hashlib
import os

import psutil
import pytest

from tests.harness import alive, run_gateway, wait_for
from tests.rigs import needs
from tests.rigs.qemu import disk_image
from tests.sandbox.providers.suite import ProviderSuite

# Even the quick ones need QEMU, which only `make test-slow` installs.
pytestmark = pytest.mark.slow


def qemu_box(image, directory, **settings):
    # Emulation works everywhere, which KVM on a host that is itself virtual does not.
    settings = {"image": str(image), "directory": str(directory), "accelerator": "tcg"} | settings
    limits = {"memory_mb": 1024, "disk_mb": 3000}
    return {"provider": "qemu", "limits": limits, "providers": {"qemu": settings}}


@pytest.mark.timeout(1900)
class TestQemu(ProviderSuite):
    start_timeout = 900
    host_address = "10.0.2.2"  # what QEMU maps to the host's loopback

    @pytest.fixture(scope="class")
    @classmethod
    def overlays(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("over,lays")

    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls, overlays):
        image = disk_image()
        before = digest(image)
        yield qemu_box(image, overlays, cpus=1, boot_timeout=cls.start_timeout)
        assert digest(image) == before

    @pytest.fixture
    def places(self, overlays):
        return lambda: set(overlays.iterdir())

    def host_processes(self, gateway, mark):
        (machine,) = (p for p in gateway.descendants() if p.name().startswith("qemu-system"))
        return [machine]

    def lose_box(self, processes):
        processes[0].kill()

    @classmethod
    def with_box(cls, client):
        client.finish(call := client.start("session:open", resource="box"), cls.start_timeout)
        assert any("cloud-init" in event["data"]["message"] for event in client.events(call))
        return client

    def test_the_agent_is_root_of_a_machine_with_room_on_its_disk(self, shared):
        assert shared.sh("id -u; systemd-detect-virt") == "0\nqemu\n"
        assert shared.sh("systemctl is-active ssh") == "active\n"
        assert int(shared.sh("df -m --output=avail /workspace").split()[1]) > 2700


@pytest.mark.timeout(1900)
def test_the_default_accelerator_works_whatever_the_state_of_kvm(tmp_path):
    box = qemu_box(disk_image(), tmp_path, accelerator="auto", boot_timeout=900)
    config = {"box": box, "resources": {"bash": {}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        assert TestQemu.with_box(client).sh("nproc") == "2\n"


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@pytest.fixture
def blank_disk(tmp_path):
    needs.program("qemu-system-x86_64", "qemu-system-x86")
    needs.program("qemu-img", "qemu-utils")
    (tmp_path / "overlays").mkdir()
    (tmp_path / "blank").write_bytes(bytes(1024 * 1024))

    def serve(**settings):
        box = qemu_box("blank", "overlays", **settings)
        return run_gateway(tmp_path, {"box": box, "resources": {"bash": {}}})

    return serve


def test_a_disk_that_never_boots_is_given_up(blank_disk, tmp_path):
    with blank_disk(boot_timeout=1) as gateway, gateway.connect() as client:
        failure = client.error("bash:run", command="true")
        assert failure.code == -32003 and "boot_timeout" in failure.message
        assert not gateway.descendants() and not list((tmp_path / "overlays").iterdir())


def test_what_qemu_refuses_is_passed_on(blank_disk):
    with blank_disk(arguments=["-no-such-flag"]) as gateway, gateway.connect() as client:
        assert "-no-such-flag: invalid option" in client.error("bash:run", command="true").message


@pytest.mark.parametrize("ending", ["drop", "kill"])
def test_a_booting_machine_counts_and_is_cleaned_up(blank_disk, tmp_path, ending):
    with blank_disk(capacity=1) as gateway, gateway.connect() as first, gateway.connect() as second:
        assert first.next_event(first.start("bash:run", command="true"))["type"] == "progress"
        assert second.error("bash:run", command="true").code == -32004
        machine = gateway.descendants()
        assert machine
        {"drop": first.drop, "kill": gateway.process.kill}[ending]()
        wait_for(lambda: not alive(machine) and not list((tmp_path / "overlays").iterdir()))


def test_a_start_sweeps_only_overlays_that_nobody_is_left_to_delete(tmp_path):
    needs.program("qemu-img", "qemu-utils")
    (overlays := tmp_path / "overlays").mkdir()
    (tmp_path / "blank").write_bytes(bytes(1024 * 1024))
    (idle := tmp_path / "qemu-system-x86_64").write_text("#!/bin/sh\nexec sleep 600\n")
    idle.chmod(0o755)
    config = {"box": qemu_box(tmp_path / "blank", overlays), "resources": {"bash": {}}}
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def left_by_a_start():
        with run_gateway(tmp_path / "next", config, env=env):
            return list(overlays.iterdir())

    with run_gateway(tmp_path, config, env=env) as gateway, gateway.connect() as client:
        client.next_event(client.start("bash:run", command="true"))
        assert len(left_by_a_start()) == 1
        # As a power cut would: none of them gets to clean up after another.
        everything = [psutil.Process(gateway.process.pid), *gateway.descendants()]
        for stop in psutil.Process.suspend, psutil.Process.kill:
            for process in everything:
                stop(process)
        wait_for(lambda: not alive(everything))
    assert list(overlays.iterdir()) and not left_by_a_start()
