"""Finding and starting Chromium, and what is left when a start is cut short."""

import psutil
import pytest

from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.chromium.executable import find_chromium
from sandbox.server.backends.resources.browser.page.log_throttle import throttle_workers
from tests.harness import alive, run_gateway, wait_for
from tests.rigs.chromium import browser_config, executable, kill, processes
from tests.sandbox.limits.hosts import as_ordinary_user, stop_wrapped


def write_program(path, script=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_a_snap_is_started_by_its_own_name_and_only_if_there_is_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    snap = tmp_path / "chromium"
    snap.symlink_to(write_program(tmp_path / "snap"))
    assert find_chromium(None, tmp_path) == find_chromium("chromium", tmp_path) == snap
    chrome = write_program(tmp_path / "opt/chrome")
    (tmp_path / "google-chrome-stable").symlink_to(chrome)
    assert find_chromium(None, tmp_path) == chrome


def test_session_open_reports_a_browser_that_cannot_start(tmp_path):
    working = f'exec {executable()} "$@"'
    program = write_program(tmp_path / "bin/chromium", working)
    config = browser_config(executable=str(program), spare_contexts=0)
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        write_program(program, "echo Half upgraded >&2; sleep 0.2; exit 1")
        failure = client.error("session:open", resource="browser")
        assert failure.code == -32003 and "Half upgraded" in failure.message
        write_program(program, working)
        client.call("session:open", resource="browser")
        assert processes(gateway, "--type=renderer")


@pytest.mark.parametrize("lost", ["session", "driver", "gateway"])
@pytest.mark.slow
def test_nothing_is_orphaned_by_a_loss_while_chromium_starts(tmp_path, lost):
    program = write_program(tmp_path / "bin/chromium", f'exec {executable()} "$@"')
    config = browser_config(executable=str(program), spare_contexts=0)
    env = {"TMPDIR": tmp_path}
    with run_gateway(tmp_path, config, env=env) as gateway, gateway.connect() as client:
        idle, driver = set(gateway.descendants()), processes(gateway, "run-driver")
        write_program(program, f'sleep 1.01; exec {executable()} "$@"')
        client.start("session:open", resource="browser")
        wait_for(lambda: processes(gateway, "sleep 1.01"))
        starting = set(gateway.descendants()) - idle
        assert "bwrap" in {process.name() for process in starting}
        if lost == "session":
            client.drop()
        else:
            kill(driver if lost == "driver" else [psutil.Process(gateway.process.pid)])
        wait_for(lambda: not alive(starting))
        wait_for(lambda: not list(tmp_path.glob("towline-browser-*")), 15)


def test_an_ordinary_users_gateway_runs_chromium_in_a_jail(open_path, site):
    command = as_ordinary_user(open_path)
    with run_gateway(open_path, browser_config(spare_contexts=0), command=command) as gateway:
        with gateway.connect() as client:
            state = client.call("browser:navigate", url=site.add("<title>ok</title>"))
            assert state["title"] == "ok" and client.call("browser:screenshot")["width"] == 1280
            assert "Chromium runs in bubblewrap" in gateway.log
            file = site.add("saved", headers={"Content-Disposition": "attachment"})
            client.call("browser:navigate", url=file)
            (download,) = client.call("browser:downloads")["downloads"]
            assert client.sh(f"cat {download['path']}") == "saved"
        wait_for(lambda: not processes(gateway, "--remote-debugging-pipe"))
        stop_wrapped(gateway)


async def test_a_chromium_without_nested_sessions_can_still_open_tabs():
    class DevTools:
        def __init__(self):
            self.listeners, self.refused = {}, []
            self.on = self.listeners.__setitem__

        async def send(self, method, params):
            self.refused.append(method)
            raise pw.Error(f"'{method}' wasn't found")

    await throttle_workers(devtools := DevTools())
    worker = {"sessionId": "1", "targetInfo": {"type": "worker"}}
    await devtools.listeners["Target.attachedToTarget"](worker)
    assert set(devtools.refused) == {"Target.setAutoAttach", "Target.sendMessageToTarget"}
