"""The box's proxy beside a direct connection, and the web tools beside their bare libraries."""

import subprocess
import time

import html_to_markdown
import httpx2

from tests.benchmarks.measure import Session, p50, p99, timings
from tests.harness import run_gateway
from tests.sandbox.egress.origin import Origin
from tests.sandbox.web import stand_ins

HOST = "127.0.0.2"  # which a box sends to its proxy
MEGABYTE, DOWNLOAD_MB = bytes(1_000_000), 500
SECTION = b"<h2>Tides</h2><p>The <a href='/moon'>moon</a> pulls the <b>sea</b> twice a day.</p>"
PAGES = {"/2kB": SECTION * 25, "/300kB": SECTION * 3600}


def respond(request):
    if request.path == "/download":
        request.reply(headers={"Content-Length": DOWNLOAD_MB * len(MEGABYTE)})
        for _ in range(DOWNLOAD_MB):
            request.wfile.write(MEGABYTE)
    else:
        request.reply(PAGES.get(request.path, b"ok"), headers={"Content-Type": "text/html"})


def run(report, directory):
    with Origin(respond, host=HOST) as site, stand_ins.StandIn(stand_ins.serper) as serper:
        config = {
            "box": {"network": {"mode": "allowlist", "allow": [HOST]}},
            "resources": {"bash": {}},
            "apis": {"visit": {}, "websearch": {"api_key": stand_ins.KEY, "url": serper.url}},
        }
        with run_gateway(directory, config) as gateway, Session(gateway) as session:
            proxy(report, session, site)
            fairness(report, gateway, session, site)
            tools(report, session, site, serper)


def proxy(report, session, site):
    def direct(command):
        return subprocess.check_output(f"{command} --noproxy '*'", shell=True, text=True)

    def boxed(command):
        return session.call("bash:run", command=command)["stdout"]

    download = f"curl -fs -o /dev/null -w '%{{speed_download}}' {site.url}/download"
    report("download, direct", float(direct(download)) / 1e6, "MB/s")
    for route, flag in ("plain", ""), ("tunnel", "--proxytunnel"):
        speed = float(boxed(f"{download} {flag}")) / 1e6
        report(f"download in a box, {route}", speed, "MB/s", at_least=200)
    for kind, flag in ("kept", ""), ("new", "-H 'Connection: close'"):
        requests = f"curl -fs -o /dev/null -w '%{{time_total}} ' {flag} '{site.url}/[1-200]'"
        for place, shell in ("direct", direct), ("in a box", boxed):
            taken = p50([float(seconds) * 1000 for seconds in shell(requests).split()])
            report(f"small request on a {kind} connection, {place}, p50", taken, "ms")


def fairness(report, gateway, session, site):
    with Session(gateway) as neighbour:
        neighbour.call("bash:run", command="true")
        session.start("bash:run", command=f"curl -s -o /dev/null {site.url}/download")
        time.sleep(0.05)
        taken = timings(lambda: neighbour.call("bash:run", command="echo hi"), 100)
        session.call("bash:run", command="true")
    report("a neighbour's echo during a download, p99", p99(taken), "ms", at_most=10)


def tools(report, session, site, serper):
    with httpx2.Client(trust_env=False, headers={"X-API-KEY": stand_ins.KEY}) as bare:
        for path in PAGES:
            url = site.url + path
            taken = timings(lambda url=url: html_to_markdown.convert(bare.get(url).text), 20)
            report(f"httpx2 and html-to-markdown, {path[1:]} page, p50", p50(taken), "ms")
            taken = timings(lambda url=url: session.call("visit", url=url), 20)
            report(f"visit, {path[1:]} page, p50", p50(taken), "ms")
        taken = timings(lambda: session.call("visit", url=url, offset=20_000), 100)
        report("visit, a later part, p50", p50(taken), "ms", at_most=1)
        taken = timings(lambda: bare.post(f"{serper.url}/search", json={"q": "a"}).json(), 100)
        report("httpx2 to a Serper stand-in, p50", p50(taken), "ms")
        report("search, p50", p50(timings(lambda: session.call("search", query="a"), 100)), "ms")
