"""The console in Firefox, and behind TLS and nginx with two replicas."""

import re
from contextlib import ExitStack

import pytest
import trustme
from playwright.sync_api import expect

from tests.gateway.console.driving import button, cards, switch_to, take_over, terminal, type_line
from tests.harness import ROOT, TIMEOUT, TOKEN, run_gateway, wait_for
from tests.rigs.daemon import free_port
from tests.rigs.firefox import ENTER, ESCAPE, SHIFT, firefox
from tests.rigs.nginx import nginx

pytestmark = pytest.mark.slow

LOGIN = """<body style="margin: 0"><input style="width: 300px; height: 90px"
  onchange="document.body.append('Hello, ' + value)">"""


@pytest.fixture(scope="module")
def config():
    return {"server": {"drain_timeout": 0}, "resources": {"bash": {}, "file": {}, "browser": {}}}


def serve_login(agent):
    agent.call("file:write", path="index.html", content=LOGIN)
    job = agent.call("bash:start", command="python3 -um http.server 3000")["job"]
    agent.call("bash:read", job=job, pattern="Serving")
    return job


def test_a_pass_in_firefox(gateway, agent, tmp_path):
    job = serve_login(agent)
    preview = agent.call("port:expose", port=3000)["url"]
    agent.call("browser:navigate", url="index.html")
    with firefox(tmp_path) as tab:
        tab.go(f"http://127.0.0.1:{gateway.port}/#token={TOKEN}")
        tab.find(".xterm-rows", "/workspace")
        tab.type(f"expr 50 - 8{ENTER}")
        tab.find(".xterm-rows", "42")

        tab.click(".session", "the agent")
        tab.find(".card", "Serving HTTP")
        waiting = agent.start("browser:wait", text="Hello, Zoë", timeout=TIMEOUT)
        tab.click("button", "Take over")
        tab.click("canvas")
        tab.type(f"Zoë{ENTER}")
        agent.finish(waiting)
        tab.press(SHIFT, ESCAPE)
        tab.find("button", "Take over")

        tab.click(".tab", "Files")
        tab.click(".entry", "index.html")
        tab.find(".contents", "<input")
        tab.click(".tab", "Previews")
        wait_for(lambda: tab.frames() == [f"{preview}/"])
        agent.call("bash:read", job=job, pattern='"GET / ')
        tab.click(".tab", "Checkpoints")
        tab.click("button", "Take over")
        tab.click("button", "Save a checkpoint")
        tab.click("button", "Fork")
        tab.find("h1", "fork of")
        # Leaving a session ends its calls. The console handles that, but Firefox logs it anyway.
        assert set(tab.errors) <= {"ConnectionLost: The session was closed."}


@pytest.fixture
def replicas(tmp_path):
    """The address of deploy/nginx.conf with TLS added, and the two gateways behind it."""
    port, pem = free_port(), tmp_path / "site.pem"
    certificate = trustme.CA().issue_cert("localhost", "*.previews.localhost")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    site = (ROOT / "deploy/nginx.conf").read_text().replace("/var/log/nginx", str(tmp_path))
    site = site.replace(":8765;", f":{port} ssl; ssl_certificate {pem}; ssl_certificate_key {pem};")
    server = {"drain_timeout": 0, "preview_url": f"https://*.previews.localhost:{port}"}
    with ExitStack() as stack:
        gateways = {}
        for name, shipped in ("one", 8771), ("two", 8772):
            config = {"server": server | {"replica": name}, "resources": {"bash": {}, "file": {}}}
            gateways[name] = stack.enter_context(run_gateway(tmp_path / name, config))
            site, count = re.subn(rf":{shipped}\b", f":{gateways[name].port}", site)
            assert count == 2
        stack.enter_context(nginx(tmp_path, site))
        yield f"https://localhost:{port}", gateways


def test_a_pass_behind_tls_and_nginx_with_two_replicas(chromium, replicas):
    address, gateways = replicas
    with (
        chromium.new_context(ignore_https_errors=True) as context,
        gateways["two"].connect("label=on%20two") as agent,
    ):
        serve_login(agent)
        agent.call("port:expose", port=3000)
        page = context.new_page()
        page.goto(f"{address}/#token={TOKEN}&replica=two")
        switch_to(page, agent)
        expect(cards(page).last).to_contain_text("Serving HTTP")
        take_over(page)
        button(page, "New shell").click()
        type_line(page, "echo $((6 * 7))")
        expect(terminal(page)).to_contain_text("42")
        button(page, "Previews").click()
        expect(page.frame_locator("iframe").locator("input")).to_be_visible()

        button(page, "Share view").click()
        viewer = context.new_page()
        viewer.goto(page.get_by_label("Link").input_value())
        agent.sh("echo shared")
        expect(cards(viewer).last).to_contain_text("shared")
        page.bring_to_front()
        button(page, "Close").click()
        button(page, "Checkpoints").click()
        button(page, "Save a checkpoint").click()
        button(page, "Fork").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("fork of")

        gateways["two"].process.terminate()
        expect(page.locator(".host")).to_have_text("one")
        expect(page.locator(".session strong")).to_have_text(["Your session", "Stored"])
