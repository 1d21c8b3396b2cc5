"""A client whose host has vanished is freed, and one that is only busy is not."""

import subprocess
import sys
import time

import pytest

from tests.benchmarks.measure import Session
from tests.gateway.sample import journal, sample_config
from tests.harness import ROOT, run_gateway, wait_for
from tests.rigs import needs

QUICK = {"dead_peer_timeout": 3}
#: What the gateway is doing when the client goes quiet.
ACTIVITIES = {
    "nothing": {"to": 0},
    "a trickle": {"to": 10**9, "pause": 0.5},
    "a flood": {"to": 10**9, "padding": 100_000},
}


def open_sessions(gateway):
    sessions = [Session(gateway) for _ in ACTIVITIES]
    for session, activity in zip(sessions, ACTIVITIES.values(), strict=True):
        session.call("counter:add", amount=1)
        session.start("count", **activity)
    return sessions


@pytest.mark.parametrize(
    ("server", "seconds"),
    [(QUICK, 8), pytest.param({}, 300, marks=[pytest.mark.slow, pytest.mark.timeout(400)])],
)
def test_a_blocked_client_keeps_its_session(tmp_path, server, seconds):
    with run_gateway(tmp_path, sample_config(**server)) as gateway:
        sessions = open_sessions(gateway)  # which read, and so answer pings, only when asked
        time.sleep(seconds)
        for session in sessions:
            with session:
                assert session.call("counter:add", amount=1) == {"total": 2}


def vanish(directory, server, within):
    """Runs in a network namespace of its own, where dropping every packet harms nobody."""
    subprocess.run([needs.program("ip", "iproute2"), "link", "set", "lo", "up"], check=True)
    with run_gateway(directory, sample_config(**server)) as gateway:
        sessions = open_sessions(gateway)
        time.sleep(1)
        rules = "table inet t { chain c { type filter hook input priority 0; policy drop; }; }"
        subprocess.run([needs.program("nft", "nftables"), rules], check=True)
        wait_for(lambda: sum("cleaned" in x for x in journal(gateway)) == len(sessions), within)


@pytest.mark.parametrize(
    ("server", "within"), [(QUICK, 40), pytest.param({}, 90, marks=pytest.mark.slow)]
)
def test_a_vanished_client_is_freed(tmp_path, server, within):
    needs.root("make a network namespace")
    needs.program("nft", "nftables")
    code = (
        f"from tests.gateway.test_liveness import *; vanish({str(tmp_path)!r}, {server}, {within})"
    )
    subprocess.run(["unshare", "--net", sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_sweep_survives_sockets_that_close_during_it(tmp_path):
    with run_gateway(tmp_path, {"server": QUICK, "resources": {}}) as gateway:
        sessions = [Session(gateway) for _ in range(400)]
        deadline = time.monotonic() + 2  # eight sweeps
        while time.monotonic() < deadline:
            sessions.pop(0).close()
            sessions.append(Session(gateway))
        for session in sessions:
            session.close()
    assert "Traceback" not in gateway.log  # which a sweep that failed would have logged
