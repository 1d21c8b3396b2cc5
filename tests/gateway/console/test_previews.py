"""Previews in a real browser: framed by the example page, reloading, and kept apart."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driving import button
from tests.gateway.console.test_serving import example_site  # noqa: F401
from tests.gateway.ports.visiting import start_app
from tests.harness import TOKEN
from tests.rigs import npm

VITE = "vite@7.3.8"


@pytest.fixture(scope="module")
def config():
    mounts = [{"source": str(npm.install(VITE)), "target": "/opt/vite"}]
    return {"box": {"mounts": mounts}, "resources": {"bash": {}, "file": {}}}


def test_a_vite_app_in_the_example_s_frame_reloads_when_the_agent_edits_it(
    gateway,
    page,
    client,
    example_site,  # noqa: F811
):
    ticket = client.call("ticket:create", tools=["bash:run", "port:expose"])["ticket"]
    page.goto(f"{example_site}/web-ui.html#token={ticket}")
    expect(page.get_by_role("status")).to_have_text("Ready")
    [id] = [s["id"] for s in client.call("session:list")["sessions"] if s["label"] == "web UI"]
    with gateway.connect(f"session={id}") as agent:

        def write(text):
            agent.call("file:write", path="src/main.js", content=f"document.body.append('{text}')")

        agent.call("file:write", path="index.html", content=INDEX)
        write("first draft")
        job = agent.call("bash:start", command="/opt/vite/node_modules/.bin/vite --port 3000")
        agent.call("bash:read", job=job["job"], pattern="ready in")
        with page.expect_console_message(lambda message: "[vite] connected" in message.text):
            button(page, "Show this port").click()
        expect(page.frame_locator("iframe").locator("body")).to_have_text("first draft")
        write("second draft")
        expect(page.frame_locator("iframe").locator("body")).to_have_text("second draft")


INDEX = '<!doctype html><body><script type="module" src="/src/main.js"></script>'
OPENS = """([url]) => new Promise((resolve) => {
    const socket = new WebSocket(url);
    socket.onopen = socket.onclose = (event) => resolve(event.type === "open");
})"""


def test_a_preview_s_script_reaches_nothing_of_ours(gateway, page, client):
    page.goto(f"http://localhost:{gateway.port}/#token={TOKEN}")
    expect(button(page, "Sign out")).to_be_visible()
    socket = f"ws://localhost:{gateway.port}/?token={TOKEN}"
    assert page.evaluate(OPENS, [socket])
    with gateway.connect() as neighbour:
        [ours], [theirs] = start_app(client, 3000), start_app(neighbour, 3000)
        page.goto(ours)
        assert page.evaluate("localStorage.length + sessionStorage.length") == 0
        assert not page.evaluate(OPENS, [socket])
        allows_all = f"{theirs}/answer?status=200&Access-Control-Allow-Origin=*"
        assert not page.evaluate("(url) => fetch(url).then(() => true, () => false)", allows_all)
        page.evaluate("document.cookie = 'tossed=1; Domain=localhost'; document.cookie = 'own=1'")
        assert "own=1" in page.goto(ours).json()["headers"]["cookie"]
        assert "cookie" not in page.goto(theirs).json()["headers"]


def test_a_login_works_in_another_site_s_frame(page, client, example_site):  # noqa: F811
    [url] = start_app(client, 3000)
    answer = {"status": 302, "Set-Cookie": "user=1; SameSite=Lax", "Location": "/"}
    answer["X-Frame-Options"] = "DENY"
    page.goto(f"{example_site}/")
    page.set_content(f'<iframe src="{url}/answer?{urlencode(answer)}"></iframe>')
    expect(page.frame_locator("iframe").locator("body")).to_contain_text('"cookie": "user=1"')
