import os
import pwd
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.harness import alive, run_gateway, wait_for
from tests.rigs import needs
from tests.rigs.sshd import cable, sshd
from tests.sandbox.providers.suite import (
    SMALL_LIMITS,
    ProviderSuite,
    assert_small_limits_hold,
    assert_system_calls_are_filtered,
    processes_with,
    start_daemons,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    needs.program("bwrap", "bubblewrap")
    with sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


def ssh_box(*hosts):
    return {"provider": "ssh", "providers": {"ssh": {"hosts": hosts}}}


def serve(directory, *hosts, **box):
    return run_gateway(directory, {"box": ssh_box(*hosts) | box, "resources": {"bash": {}}})


class TestSsh(ProviderSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls, server):
        return ssh_box(server.target)

    @pytest.fixture
    def places(self, server):
        return lambda: set(psutil.Process(server.pid).children())


@pytest.mark.parametrize("confinement", ["bubblewrap", "none"])
@pytest.mark.slow
def test_a_silent_link_ends_the_box_at_both_ends(server, tmp_path, confinement):
    with cable(server.port) as (port, cut):
        host = server.target | {"port": port, "silence_timeout": 3, "confinement": confinement}
        with serve(tmp_path, host) as gateway, gateway.connect() as client:
            daemons = processes_with(start_daemons(client))
            workspace = Path(client.bash("true")["cwd"])
            call = client.start("bash:run", command="echo running; sleep 600")
            client.next_event(call)
            assert len(alive(daemons)) == 3
            cut.set()
            assert "box was lost" in client.failure(call).message
            wait_for(lambda: not alive(daemons))
            if confinement == "none":
                wait_for(lambda: not workspace.parent.exists())


def test_an_idle_link_is_not_a_silent_one(server, tmp_path):
    host = server.target | {"silence_timeout": 3}
    with serve(tmp_path, host) as gateway, gateway.connect() as client:
        client.sh("V=kept")
        time.sleep(4)
        assert client.sh("echo $V") == "kept\n"


def test_a_stuck_supervisor_is_ended_too(server, tmp_path):
    with serve(tmp_path, server.target) as gateway, gateway.connect() as client:
        daemons = processes_with(start_daemons(client))
        supervisor = next(p for p in daemons[0].parents() if "towline-supervisor" in p.cmdline())
        supervisor.send_signal(signal.SIGSTOP)
        gateway.process.kill()
        wait_for(lambda: not alive([supervisor, *daemons]))


def test_unconfined_boxes_end_with_the_gateway(server, tmp_path):
    host = server.target | {"confinement": "none"}
    with serve(tmp_path, host) as gateway, gateway.connect() as client:
        daemons = processes_with(start_daemons(client))
        workspace = Path(client.bash(f"cp {server.directory}/known_hosts .")["cwd"])
        assert (workspace / "known_hosts").exists() and len(daemons) == 3
        gateway.process.kill()
        wait_for(lambda: not alive(daemons) and not workspace.parent.exists())


def test_confined_boxes_are_never_root_and_are_limited(server, tmp_path):
    with (
        serve(tmp_path, server.target, limits=SMALL_LIMITS) as gateway,
        gateway.connect() as client,
    ):
        assert {p.uids().real != 0 for p in processes_with(start_daemons(client))} == {True}
        assert_small_limits_hold(client)


def test_a_session_chooses_lower_limits(server, tmp_path):
    with serve(tmp_path, server.target) as gateway, gateway.connect() as client:
        client.call("session:open", resource="box", options={"limits": SMALL_LIMITS})
        assert_small_limits_hold(client)


def test_a_session_chooses_a_mount_and_can_leave_no_set_uid_program_there(server, tmp_path):
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o777)
        mounts = [{"source": shared, "target": "/out", "writable": True, "name": "out"}]
        with serve(tmp_path, server.target, mounts=mounts) as gateway, gateway.connect() as client:
            client.call("session:open", resource="box", options={"mounts": ["out"]})
            assert "not permitted" in client.bash("touch /out/a; chmod u+s /out/a")["stderr"]
        assert os.listdir(shared) == ["a"]


def test_boxes_spread_over_the_hosts_up_to_their_capacity(tmp_path):
    with sshd(tmp_path / "a") as small, sshd(tmp_path / "b") as large, ExitStack() as stack:
        hosts = (
            small.target | {"capacity": 1, "key": "a/client_key"},
            large.target | {"capacity": 2},
        )
        gateway = stack.enter_context(serve(tmp_path, *hosts))
        *clients, late = (stack.enter_context(gateway.connect()) for _ in range(4))
        for client, call in [(c, c.start("bash:run", command="true")) for c in clients]:
            client.finish(call)
        assert (small.logins, large.logins) == (1, 2)
        refusal = late.error("bash:run", command="true")
        assert refusal.code == -32004 and "capacity" in refusal.message
        clients[0].call("session:reset")
        assert late.sh("echo ok") == "ok\n"


def test_more_boxes_start_at_once_than_sshd_lets_log_in(server, tmp_path):
    with serve(tmp_path, server.target) as gateway, ExitStack() as stack:
        clients = [stack.enter_context(gateway.connect()) for _ in range(16)]
        for client, call in [(c, c.start("bash:run", command="echo ok")) for c in clients]:
            assert client.finish(call)["stdout"] == "ok\n"


def test_a_failing_host_is_passed_over(server, tmp_path):
    untrusted = server.target | {"known_hosts": "/dev/null"}
    with serve(tmp_path, untrusted, server.target) as gateway:
        for _ in range(2):
            with gateway.connect() as client:
                assert client.sh("echo ok") == "ok\n"
        assert gateway.log.count("its host key") == 1


def test_a_host_where_bubblewrap_fails_is_passed_over_too(server, tmp_path):
    hosts, mounts = [server.target] * 2, [{"source": "/no/such/data"}]
    with serve(tmp_path, *hosts, mounts=mounts) as gateway, gateway.connect() as client:
        message = client.error("bash:run", command="true").message
    assert message.count("can't confine a box") == message.count("/no/such/data") == 2


def test_what_a_host_lacks_is_named_and_its_chatter_is_ignored(tmp_path):
    if not pwd.getpwuid(os.getuid()).pw_shell.endswith("/bash"):
        needs.lacking("this account's shell doesn't read ~/.bashrc")
    (programs := tmp_path / "bin").mkdir()
    with sshd(tmp_path / "sshd") as server, serve(tmp_path, server.target) as gateway:
        bashrc = server.directory / "home/.bashrc"
        bashrc.write_text(f"PATH={programs}")
        with gateway.connect() as client:
            assert "can't run python3" in client.error("bash:run", command="true").message
            (programs / "python3").symlink_to("/usr/bin/python3")
            assert "Install bubblewrap" in client.error("bash:run", command="true").message
            bashrc.write_text("echo Welcome; echo back >&2")
            assert client.sh("echo ok") == "ok\n"


def test_a_confined_box_has_the_seccomp_filter(server, tmp_path):
    with serve(tmp_path, server.target) as gateway, gateway.connect() as client:
        assert_system_calls_are_filtered(client)
