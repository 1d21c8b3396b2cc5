"""Behind each shipped nginx configuration, a vanished client is freed and a blocked one is kept."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.gateway.sample import journal, sample_config
from tests.gateway.test_liveness import open_sessions
from tests.harness import ROOT, run_gateway, wait_for
from tests.rigs import needs
from tests.rigs.daemon import daemon
from tests.rigs.nginx import nginx

FRONT = SimpleNamespace(url="ws://127.0.0.1:8765")


@contextmanager
def plain_router(directory, port, quick):
    site = (ROOT / "deploy/nginx.conf").read_text().replace("/var/log/nginx", str(directory))
    with nginx(directory, re.sub(":877[12]", f":{port}", site)):
        yield


@contextmanager
def kubernetes_router(directory, port, quick):
    """Started as router.yaml starts it, but with an address in place of the cluster's DNS."""
    shipped = ROOT / "deploy/kubernetes"
    config = (shipped / "nginx.conf").read_text().replace("/tmp/", f"{directory}/")
    config = config.replace("$service.towline.svc.cluster.local:8765", f"127.0.0.1:{port}")
    config = re.sub("resolver .*", "", config).replace("stderr crit", "stderr notice")
    (directory / "nginx.conf").write_text(config)
    script = (shipped / "listen.pl").read_text()
    (directory / "listen.pl").write_text(script.replace("=> 4000", "=> 1000") if quick else script)
    command = [needs.program("perl", "perl-base"), directory / "listen.pl", "8765"]
    command += [needs.program("nginx", "nginx-light"), "-e", "stderr", "-c"]
    with daemon([*command, directory / "nginx.conf"], directory / "nginx.log", "getrlimit") as main:
        try:
            yield
        finally:
            main.terminate()  # killing it would leave its worker behind
            main.wait()


def drain(sessions):
    for session in sessions:
        session.receive_ready()


def vanish_beside_blocked_clients(directory, router, quick):
    """Runs in a network namespace of its own. It drops some clients' packets, and no others."""
    subprocess.run([needs.program("ip", "iproute2"), "link", "set", "lo", "up"], check=True)
    server, seconds = ({"dead_peer_timeout": 3}, 40) if quick else ({}, 120)
    with (
        run_gateway(directory, sample_config(**server)) as gateway,
        router(directory, gateway.port, quick),
    ):
        blocked = open_sessions(FRONT)  # which read, and so answer pings, only when asked
        vanishing = open_sessions(FRONT)
        for _ in range(3):
            drain(vanishing[1:])  # output is flowing
        ports = ", ".join(str(local_port(session)) for session in vanishing)
        drops = f"tcp sport {{ {ports} }} drop; tcp dport {{ {ports} }} drop;"
        rules = f"table inet t {{ chain c {{ type filter hook input priority 0; {drops} }}; }}"
        subprocess.run([needs.program("nft", "nftables"), rules], check=True)
        began = time.monotonic()
        wait_for(lambda: sum("cleaned" in x for x in journal(gateway)) >= len(vanishing), seconds)
        print(f"noticed after {time.monotonic() - began:.0f} s")
        time.sleep(3 if quick else 60)
        for session in blocked:
            with session:
                assert session.call("counter:add", amount=1) == {"total": 2}


def local_port(session):
    with socket.socket(fileno=os.dup(session.fileno())) as tcp:
        return tcp.getsockname()[1]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "router", [plain_router, pytest.param(kubernetes_router, marks=pytest.mark.slow)]
)
def test_a_vanished_client_is_freed_and_a_blocked_one_kept(tmp_path, router, quick):
    needs.root("make a network namespace")
    needs.program("nft", "nftables")
    needs.program("nginx", "nginx-light")
    if router is kubernetes_router and not Path("/proc/sys/net/ipv4/tcp_rto_max_ms").exists():
        pytest.skip("listen.pl needs Linux 6.15")
    arguments = f"Path({str(tmp_path)!r}), {router.__name__}, {quick}"
    code = f"from {__name__} import *; vanish_beside_blocked_clients({arguments})"
    subprocess.run(["unshare", "--net", sys.executable, "-c", code], cwd=ROOT, check=True)
