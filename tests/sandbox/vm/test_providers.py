"""The desktop in boxes other than the default one."""

from contextlib import ExitStack

import psutil
import pytest

from tests.harness import alive, run_gateway, towline_command, wait_for
from tests.rigs import needs, pythons
from tests.rigs.dockerd import IMAGE, dockerd
from tests.rigs.sshd import sshd
from tests.sandbox.vm.applications import CHINESE, becomes, open_terminal


@pytest.mark.parametrize("provider", ["none", "ssh"])
def test_two_desktops_work_side_by_side_and_end_with_their_sessions(config, tmp_path, provider):
    with ExitStack() as stack:
        box = {"provider": provider}
        if provider == "ssh":
            server = stack.enter_context(sshd(tmp_path / "ssh"))
            box["providers"] = {"ssh": {"hosts": [server.target]}}
        gateway = stack.enter_context(run_gateway(tmp_path / "gateway", config | {"box": box}))
        texts = {stack.enter_context(gateway.connect()): text for text in ("ÀÉ ß", CHINESE[:30])}
        for client in texts:
            open_terminal(client)
        for client, text in texts.items():
            client.call("vm:type", text=text)
            becomes(lambda client=client: client.bash("cat typed")["stdout"], text)

        parent = psutil.Process(server.pid if provider == "ssh" else gateway.process.pid)
        servers = [child for child in parent.children(True) if child.name() == "Xtigervnc"]
        assert len(servers) == 2
        for client in texts:
            client.drop()
        wait_for(lambda: not alive(servers))


@pytest.mark.slow
@pytest.mark.parametrize("identity", [{"user": "65534:65534"}, {}], ids=["nobody", "root"])
def test_a_desktop_works_in_a_container(config, tmp_path, identity):
    with dockerd() as engine:
        box = {
            "provider": "docker",
            "providers": {"docker": {"url": engine.url, "image": IMAGE} | identity},
            "mounts": [{"source": "/usr"}, {"source": "/etc/fonts"}],  # the image has no X
        }
        with run_gateway(tmp_path, config | {"box": box}) as gateway, gateway.connect() as client:
            open_terminal(client)
            client.call("vm:type", text=CHINESE)
            becomes(lambda: client.bash("cat typed")["stdout"], CHINESE)


def test_a_terminal_works_for_a_root_that_has_only_lost_its_capabilities(config, tmp_path):
    needs.root("dropping capabilities")
    command = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *towline_command()]
    config = config | {"box": {"provider": "none"}}
    with run_gateway(tmp_path, config, command=command) as gateway, gateway.connect() as client:
        open_terminal(client)
        client.call("vm:type", text="word")
        becomes(lambda: client.bash("cat typed")["stdout"], "word")


def test_a_desktop_works_on_condas_build_of_the_oldest_python(config, tmp_path):
    """It lacks `memfd_create`, and `posix_spawn`'s `setsid`."""
    env = {"PATH": f"{pythons.install(pythons.OLDEST_IN_BOX)}/bin:/usr/bin:/bin"}
    with (
        run_gateway(tmp_path, config | {"box": {"provider": "none"}}, env=env) as gateway,
        gateway.connect() as client,
    ):
        pid = open_terminal(client)
        helper = client.sh(f"readlink /proc/$(cut -d' ' -f4 /proc/{pid}/stat)/exe")
        assert helper.endswith(f"/bin/python{pythons.OLDEST_IN_BOX}\n")
        client.call("vm:type", text=CHINESE)
        becomes(lambda: client.bash("cat typed")["stdout"], CHINESE)
