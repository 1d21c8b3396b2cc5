"""The files that the gateway serves, and a page of another origin that uses them."""

import functools
import http.client
import http.server
import threading

import pytest
from playwright.sync_api import expect

from gateway.console import STATIC
from tests.gateway.console.driving import button
from tests.harness import ROOT


def fetch(gateway, path):
    """Unlike urllib, this sends the path as it is."""
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.headers, response.read()


def test_every_file_is_served_as_it_is(gateway):
    for file in filter(lambda path: path.is_file(), STATIC.rglob("*")):
        status, headers, body = fetch(gateway, f"/{file.relative_to(STATIC)}?query=ignored")
        assert status == 200 and body == file.read_bytes(), file
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert "unsafe" not in headers["Content-Security-Policy"]


@pytest.mark.parametrize("path", ["/../__init__.py", "/app/../index.html", "/app", "//", "/%00"])
def test_nothing_else_is(gateway, path):
    assert fetch(gateway, path)[0] == 404


def test_the_policy_is_enforced(chromium, gateway):
    with chromium.new_context() as context:
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{gateway.port}/")
        refusal = page.evaluate(
            "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.message } }"
        )
    assert "TrustedHTML" in refusal


@pytest.fixture
def example_site(gateway, tmp_path):
    example = (ROOT / "examples/web-ui.html").read_text()
    (tmp_path / "web-ui.html").write_text(example.replace(":8765", f":{gateway.port}"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_one_file_web_ui(page, example_site, client):
    ticket = client.call("ticket:create", tools=["bash:run"])["ticket"]
    page.goto(f"{example_site}/web-ui.html#token={ticket}")
    page.get_by_label("Command").fill("echo '<b>early</b>'; sleep 600")
    button(page, "Run").click()
    expect(page.locator("pre")).to_have_text("<b>early</b>")
    button(page, "Stop").click()
    expect(page.get_by_role("status")).to_contain_text("cancelled")
    page.get_by_label("Command").fill("(exit 7)")
    button(page, "Run").click()
    expect(page.get_by_role("status")).to_have_text("Exit code 7")
    assert ticket not in page.url
