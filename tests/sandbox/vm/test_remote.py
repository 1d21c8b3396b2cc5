"""Desktops that already run: a real VNC server behind a real sshd."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from sandbox.server.backends.resources.vm.in_box.wm_config import OPENBOX_SETTINGS
from tests.harness import RpcFailure, alive, run_gateway, towline_command, wait_for
from tests.rigs import needs
from tests.rigs.daemon import daemon, free_port
from tests.rigs.sshd import cable, sshd
from tests.sandbox.vm.applications import CHINESE, becomes, open_terminal, picture

PASSWORD = "open sesame"


class Machine:
    def __init__(self, directory, settings):
        self.directory, self.settings = directory, settings
        self.env = os.environ | {
            "DISPLAY": settings["display"],
            "XAUTHORITY": settings["xauthority"],
            "HOME": str(directory),
            "LC_ALL": "C.UTF-8",
        }

    @contextmanager
    def running(self, *command, **options):
        with subprocess.Popen(command, env=self.env, cwd=self.directory, **options) as process:
            try:
                yield process
            finally:
                process.terminate()

    def output(self, *command):
        return subprocess.run(command, env=self.env, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def machine(desktop_programs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("machine")
    passwd = needs.program("tigervncpasswd", "tigervnc-tools")
    (directory / "passwd").write_bytes(
        subprocess.check_output([passwd, "-f"], input=PASSWORD.encode())
    )
    number = next(n for n in range(500, 600) if not Path(f"/tmp/.X{n}-lock").exists())
    authority, port = directory / "authority", free_port()
    authority.touch()
    xauth = needs.program("xauth", "xauth")
    subprocess.check_call([xauth, "-f", authority, "add", f":{number}", ".", secrets.token_hex(16)])
    command = f"""Xtigervnc :{number} -auth {authority} -geometry 1024x768 -localhost -noreset
        -rfbport {port} -SecurityTypes VncAuth -PasswordFile {directory}/passwd -UseBlacklist=0"""
    with (
        sshd(directory / "ssh") as server,
        daemon(command.split(), directory / "vnc.log", ready="created VNC server") as x_server,
    ):
        desktop = {"vnc_port": port, "vnc_password": PASSWORD, "display": f":{number}"}
        machine = Machine(directory, server.target | desktop | {"xauthority": str(authority)})
        # Rebinding at each change of the keyboard would slow the tests of typing.
        (directory / "rc.xml").write_text(OPENBOX_SETTINGS)
        openbox = ["openbox", "--config-file", directory / "rc.xml", "--startup", "touch managed"]
        try:
            with machine.running(*openbox):
                wait_for((directory / "managed").exists)
                yield machine
        finally:
            x_server.terminate()  # so that it removes its lock
            x_server.wait()


def serving(*desktops, lease_timeout=60):
    return {"resources": {"vm": {"config": {"desktops": desktops, "lease_timeout": lease_timeout}}}}


@pytest.fixture(scope="module")
def config(machine):
    return serving(machine.settings)


def text_of(path):
    return lambda: path.read_text(errors="replace") if path.exists() else None


def test_a_remote_desktop_is_used_and_then_left_as_it_was_found(machine, gateway, tmp_path):
    with gateway.connect() as client:
        assert picture(client.call("vm:screenshot")).size == (1024, 768)
        terminal = psutil.Process(open_terminal(client, tmp_path / "typed", "-u8 +lc"))
        client.call(
            "vm:launch", command=f"setsid -f sh -c 'echo $$ >{tmp_path}/pid; exec sleep 600'"
        )
        for helper in terminal.parents()[:2]:  # as an agent's `pkill python` would
            assert helper.name().startswith("python")
            helper.terminate()
        stray = psutil.Process(int(wait_for(text_of(tmp_path / "pid"))))
        client.call("vm:type", text=f"测试中文 ÀÉ ß\n{CHINESE}")
        becomes(text_of(tmp_path / "typed"), f"测试中文 ÀÉ ß\n{CHINESE}")
        assert "U660E" in machine.output("xkbcomp", machine.settings["display"], "-")
        client.drop()
    wait_for(lambda: not alive([terminal, stray]))
    keymap = machine.output("xkbcomp", machine.settings["display"], "-")
    assert "xkb_symbols" in keymap and "U660E" not in keymap


def test_a_dropped_session_lets_go_of_keys_and_buttons(machine, gateway, tmp_path):
    log = tmp_path / "events"
    xev = ["stdbuf", "-oL", "xev", "-geometry", "1024x768+0+0"]
    with log.open("w") as output, machine.running(*xev, stdout=output):
        wait_for(lambda: "FocusIn" in log.read_text())
        with gateway.connect() as client:
            client.call("vm:key_down", key="shift")
            client.call("vm:mouse_down", x=500, y=500)
            wait_for(lambda: "ButtonPress" in log.read_text())
            assert "Release" not in log.read_text()
            client.drop()
        wait_for(lambda: "ButtonRelease" in log.read_text() and "KeyRelease" in log.read_text())


def test_a_silent_link_ends_the_lease_at_the_far_end(machine, client, tmp_path):
    with cable(machine.settings["port"]) as (port, cut):
        desktop = machine.settings | {"port": port, "silence_timeout": 3}
        with run_gateway(tmp_path, serving(desktop)) as other, other.connect() as first:
            terminal = psutil.Process(open_terminal(first, tmp_path / "typed"))
            cut.set()
            wait_for(lambda: not alive([terminal]), 30)
            wait_for(lambda: succeeds(client))


def test_what_the_account_prints_at_login_is_ignored(machine, tmp_path):
    with sshd(tmp_path / "ssh") as server:
        (server.directory / "home/.bashrc").write_text("echo Welcome")
        with (
            run_gateway(tmp_path, serving(machine.settings | server.target)) as gateway,
            gateway.connect() as client,
        ):
            wait_for(lambda: succeeds(client), 20)  # an earlier lease may still be ending
            log = client.call("vm:launch", command="pwd")["log"]
            assert Path(log).read_text() == f"{server.directory}/home\n"


def test_paths_start_at_the_configuration(machine, tmp_path):
    shutil.copy(machine.settings["key"], tmp_path / "key")
    desktop = machine.settings | {"key": "key", "display": None}
    (tmp_path / "config.json").write_text(json.dumps(serving(desktop)))
    elsewhere = ["sh", "-c", 'exec "$@" --config ../config.json', "sh", *towline_command()]
    with (
        run_gateway(tmp_path / "elsewhere", None, command=elsewhere) as gateway,
        gateway.connect() as client,
    ):
        assert client.call("vm:screenshot")["width"] == 1024


def test_a_second_session_waits_for_the_lease(gateway):
    with gateway.connect() as first, gateway.connect() as second, gateway.connect() as third:
        first.call("vm:screenshot")
        abandoned = second.start("vm:screenshot")
        assert "in use" in second.next_event(abandoned)["data"]["message"]
        waiting = third.start("vm:screenshot")
        assert "in use" in third.next_event(waiting)["data"]["message"]
        second.drop()
        first.drop()
        assert third.finish(waiting)["width"] == 1024


def test_neither_a_full_pool_nor_another_gateway_shares_a_desktop(machine, client, tmp_path):
    client.call("vm:screenshot")
    with (
        run_gateway(tmp_path, serving(machine.settings, lease_timeout=0)) as other,
        other.connect() as first,
        other.connect() as second,
    ):
        assert "another gateway" in first.error("vm:screenshot").message
        client.call("session:close", resource="vm")
        wait_for(lambda: succeeds(first))
        failure = second.error("vm:screenshot")
        assert (failure.code, "lease_timeout" in failure.message) == (-32004, True)
        assert "size" in second.error("session:open", resource="vm", options={"width": 800}).message
        first.call("session:close", resource="vm")


def succeeds(client):
    try:
        return client.call("vm:screenshot")
    except RpcFailure:
        return None


def test_vnc_alone_types_ascii_and_refuses_the_rest(machine, tmp_path):
    broken = machine.settings | {"display": None, "vnc_password": "wrong"}
    typed = tmp_path / "typed"
    with (
        run_gateway(tmp_path, serving(broken, machine.settings | {"display": None})) as gateway,
        gateway.connect() as client,
        machine.running("xterm", "-e", f"stty -icanon; cat > {typed}"),
    ):
        wait_for(lambda: "xterm" in focused_class(machine))
        client.call("vm:key", key="CapsLock")
        client.call("vm:type", text="Hello!")
        client.call("vm:key", key="CapsLock")
        assert "`display`" in client.error("vm:type", text="café").message
        assert "`display`" in client.error("vm:launch", command="xterm").message
        client.call("vm:clipboard", text=" 测试")
        client.call("vm:key", key="shift+Insert")
        becomes(text_of(typed), "Hello! 测试")
        assert "vnc_password" in gateway.log and PASSWORD not in gateway.log


def focused_class(machine):
    window = machine.output("xprop", "-root", "_NET_ACTIVE_WINDOW").split()[-1]
    return machine.output("xprop", "-id", window, "WM_CLASS") if int(window, 16) else ""


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"vnc_password": None}, "Set `vnc_password`"),
        ({"xauthority": os.devnull}, "`xauthority`"),
        ({"vnc_port": "ssh"}, "not VNC's"),
    ],
)
def test_a_mistake_in_the_settings_is_named(machine, tmp_path, mistake, words):
    settings = machine.settings | mistake
    if settings["vnc_port"] == "ssh":
        settings["vnc_port"] = settings["port"]
    with run_gateway(tmp_path, serving(settings)) as gateway, gateway.connect() as client:
        failure = client.error("vm:screenshot")
    assert (failure.code, words in failure.message) == (-32003, True), failure
