"""Nothing is left of a box that is ended while it starts."""

from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.harness import run_gateway, wait_for


def processes_of(folder):
    """The bubblewraps on the host that have a box in this folder, and the forks of its zygote."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.name() == "bwrap":
                traces = " ".join(process.cmdline())
            elif process.name() in ("towline-monitor", "python3"):
                traces = Path(f"/proc/{process.pid}/mountinfo").read_text()
            else:
                continue
            if folder.name in traces:
                found.append(process)
    return found


@pytest.mark.parametrize("zygote", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ending", ["the sessions close", "the gateway is killed"])
def test_forty_boxes_are_ended_as_they_start(tmp_path, ending, zygote):
    box = {"provider": "bubblewrap", "spares": 0, "providers": {"bubblewrap": {"zygote": zygote}}}
    config = {"box": box, "resources": {"bash": {}}}
    with run_gateway(tmp_path, config) as gateway, ExitStack() as sessions:
        (folder,) = tmp_path.glob("data/towline/boxes/*")
        clients = [sessions.enter_context(gateway.connect()) for _ in range(40)]
        for client in clients:
            client.start("bash:run", command="echo hi")
        wait_for(lambda: processes_of(folder))
        if ending == "the gateway is killed":
            gateway.process.kill()
        for client in clients:
            client.drop()
        wait_for(lambda: not list(folder.glob("[0-9]*")) and not processes_of(folder))
