"""Nothing is left of a box that is ended while it starts."""

from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.harness import run_gateway, wait_for

CONFIG = {"box": {"provider": "bubblewrap", "spares": 0}, "resources": {"bash": {}}}


def bubblewraps_of(folder):
    """Every bubblewrap on the host that has a box in this folder, whoever its parent is now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "bwrap" and any(folder.name in word for word in process.cmdline()):
                found.append(process)
    return found


@pytest.mark.parametrize("ending", ["the sessions close", "the gateway is killed"])
def test_forty_boxes_are_ended_as_they_start(tmp_path, ending):
    with run_gateway(tmp_path, CONFIG) as gateway, ExitStack() as sessions:
        (folder,) = tmp_path.glob("data/towline/boxes/*")
        clients = [sessions.enter_context(gateway.connect()) for _ in range(40)]
        for client in clients:
            client.start("bash:run", command="echo hi")
        wait_for(lambda: bubblewraps_of(folder))
        if ending == "the gateway is killed":
            gateway.process.kill()
        for client in clients:
            client.drop()
        wait_for(lambda: not list(folder.glob("*")) and not bubblewraps_of(folder))
