"""A preview beside a direct connection to the same server."""

import subprocess
import sys

from tests.benchmarks.measure import p50
from tests.gateway.ports import app
from tests.gateway.ports.visiting import start_app
from tests.harness import run_gateway
from tests.rigs.daemon import daemon, free_port


def curl(url, figure):
    command = ["curl", "-fs", "--noproxy", "*", "-o", "/dev/null", "-w", f"%{{{figure}}} ", url]
    return p50([float(each) for each in subprocess.check_output(command).split()])


def run(report, directory):
    port = free_port()
    with (
        daemon([sys.executable, app.__file__, str(port)], directory / "app.log", "listening"),
        run_gateway(directory, {"resources": {"bash": {}}}) as gateway,
        gateway.connect() as client,
    ):
        urls = f"http://127.0.0.1:{port}", *start_app(client, 3000)
        direct, preview = (curl(f"{url}/bytes?[1-2000]", "time_total") * 1000 for url in urls)
        report("a small request, direct, p50", direct, "ms")
        report("added by a preview", preview - direct, "ms", at_most=1)
        direct, preview = (curl(f"{url}/bytes?50000000[1-3]", "speed_download") for url in urls)
        report("500 MB, direct", direct / 1e6, "MB/s")
        report("500 MB, through a preview", preview / 1e6, "MB/s", at_least=200)
