"""What a browser can reach, and what can reach it."""

import os
import re
import socket
import threading
from contextlib import aclosing, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
import psutil
import pytest
import trustme
from websockets.sync.server import serve

from sandbox.boxes.linux.host_limits import HostLimits
from sandbox.concurrency.background import open_background
from sandbox.server.backends.resources.browser.chromium.launch import Launcher
from sandbox.server.backends.resources.browser.chromium.pool import PooledBrowser
from sandbox.server.backends.resources.browser.settings import BrowserOptions, BrowserSettings
from schemas.config import LimitsConfig
from schemas.errors import NotPermitted
from tests.harness import run_gateway, wait_for
from tests.rigs import needs
from tests.rigs.chromium import SITE_ADDRESS, browser_config, executable, serve_site

#: Servers that these tests start here are not on the allowlist.
UNLISTED = "127.0.0.3"
SECRET = "only-the-gateway-may-know"

ECHO = """url => new Promise(done => {{
    const socket = new WebSocket('{}');
    socket.onopen = () => socket.send('ping');
    socket.onmessage = event => done(event.data);
    socket.onerror = () => done('refused') }})"""

#: Answers a request with the size of its body, and a WebSocket's first message with "pong".
APP = r"""
import base64, hashlib, http.server

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if not (key := self.headers["Sec-WebSocket-Key"]):
            return self.do_POST()
        proof = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
        self.wfile.write(b"HTTP/1.1 101 \r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(proof))
        self.rfile.read(10)
        self.wfile.write(b"\x81\x04pong")

    def do_POST(self):
        size = b"%d" % len(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        self.wfile.write(b"HTTP/1.1 200 \r\nContent-Length: %d\r\n\r\n%s" % (len(size), size))

"""


@pytest.fixture(scope="module")
def gateway(config, tmp_path_factory):
    with run_gateway(tmp_path_factory.mktemp("gateway"), config, env={"SECRET": SECRET}) as running:
        yield running


def chromium_processes(gateway):
    found = []
    for process in gateway.descendants():
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("chrom" in process.name())
    assert found
    return found


def test_two_sessions_each_see_their_own_port_3000_tabs_and_cookies(gateway, client):
    with gateway.connect() as other:
        sessions = {"ann": client, "bob": other}
        for name, session in sessions.items():
            session.sh(f"""echo "<title>{name}</title><script>
                document.cookie = '{name}=1'; localStorage.{name} = 1</script>" > index.html
                python3 -m http.server 3000 --bind 127.0.0.1 >/dev/null 2>&1 &
                until (: </dev/tcp/127.0.0.1/3000) 2>/dev/null; do sleep 0.05; done""")
        for name, session in sessions.items():
            for host in ("127.0.0.1", "[::1]", "app.localhost", "localhost"):
                assert session.call("browser:navigate", url=f"{host}:3000")["title"] == name
        for name, session in sessions.items():
            seen = "[document.cookie, Object.keys(localStorage)]"
            assert session.call("browser:evaluate", expression=seen)["value"] == [
                f"{name}=1",
                [name],
            ]
            assert [tab["title"] for tab in session.call("browser:tabs")["tabs"]] == [name]


def test_localhost_is_not_the_host(client):
    with serve_site("127.0.0.1") as host_site:
        failure = client.error("browser:navigate", url=host_site.add("host"))
    assert "in the session's box" in failure.message and not host_site.visits


#: Tries each way to reach a server, with and without saying who asks.
KNOCK = """async server => {
    const address = way => `${server}/?${way}&${Math.random()}`;
    const load = (tag, more) => new Promise(done => document.body.append(Object.assign(
        document.createElement(tag), {src: address(tag), onload: done, onerror: done}, more)));
    const quietly = {referrerPolicy: 'no-referrer'};
    await Promise.allSettled([
        load('img'), load('script', quietly), load('iframe', quietly),
        fetch(address('fetch')),
        fetch(address('preflight'), {method: 'PUT'}),
        fetch(address('post'), {method: 'POST', body: 'x', mode: 'no-cors', ...quietly}),
        new Promise(done => new WebSocket(`${server}/?socket`).onerror = done)]) }"""
WAYS = {"img", "script", "iframe", "fetch", "preflight", "post", "socket"}


#: Serves port 3000 with `Handler`, which is defined before it, and in TLS if there is a key.
SERVE = """
import http.server, os, ssl
server = http.server.ThreadingHTTPServer(("127.0.0.1", 3000), Handler)
if os.path.exists("key.pem"):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("key.pem")
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
"""
FILES = """
from http.server import SimpleHTTPRequestHandler as Handler
Handler.protocol_version = "HTTP/1.1"
"""


def serve_in_box(client, handler, scheme):
    if scheme == "https":
        key = trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.bytes().decode()
        client.sh(f"echo '{key}' > key.pem")
    client.sh(f"""cat > app.py <<'END'{handler}{SERVE}END
        python3 app.py >>log 2>&1 & echo $! > pid
        until (: </dev/tcp/127.0.0.1/3000) 2>/dev/null; do sleep 0.05; done""")
    if scheme == "https":
        assert "ERR_CERT" in client.error("browser:navigate", url="https://localhost:3000").message
        client.call("browser:configure", ignore_https_errors=True)


@pytest.mark.parametrize("origin", ["http://127.0.0.1", "http://0.0.0.0", "https://127.0.0.1"])
def test_only_the_boxs_own_pages_reach_its_servers(client, site, show, js, origin):
    server, scheme = f"{origin}:3000", origin.partition(":")[0]

    def ways_in():
        client.sh(": > log")
        js(f"({KNOCK})('{server}')")
        return set(re.findall(r"/\?(\w+)", client.sh("cat log")))

    client.sh("echo '<title>App</title><p>' > index.html")
    serve_in_box(client, FILES, scheme)
    client.call("browser:navigate", url=server)  # which leaves a connection open
    show(f"<a href='{server}'>Back to the app</a>")
    assert ways_in() == set()
    requests = client.call("browser:network")["requests"]
    assert all("Only pages from" in r["error"] for r in requests if "/?" in r["url"])
    assert "Only pages from" in client.call("browser:snapshot")["snapshot"]
    assert client.call("browser:click", selector="a")["title"] == "App"
    for own in (server, f"{scheme}://localhost:3000", "index.html"):
        client.call("browser:navigate", url=own)
        assert ways_in() == WAYS


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_app_in_the_box_keeps_its_uploads_and_websockets(client, show, js, scheme):
    show("<p>Another site")
    serve_in_box(client, APP, scheme)
    client.call("browser:navigate", url=f"{scheme}://localhost:3000")
    for size in (3_000_000, 0, 9):
        upload = f"fetch('/', {{method: 'POST', body: new Uint8Array({size})}})"
        assert js(f"(await {upload}).json()") == size
    assert js(ECHO.format(f"{scheme}://127.0.0.1:3000")) == "pong"
    js("window.socket = new WebSocket('/'); await new Promise(done => socket.onopen = done)")
    client.sh("kill $(cat pid)")
    wait_for(lambda: js("socket.readyState === WebSocket.CLOSED"))


def test_browsing_starts_no_box(client, show):
    show("hello")
    client.call("browser:screenshot")
    assert client.call("session:info")["box"] is False


def test_the_policy_judges_pages_redirects_and_requests(client, site, show, js):
    with serve_site(UNLISTED) as unlisted:
        url = unlisted.add("no")
        redirect = site.add("", status=302, headers={"Location": url})
        for address in (url, redirect, url.replace("http:", "https:")):
            failure = client.error("browser:navigate", url=address)
            assert failure.code == -32005 and "box.network.allow" in failure.message
        show(f"<img src='{url}/image'><iframe src='{url}'></iframe>")
        assert js(f"fetch('{url}').then(() => 'read', () => 'refused')") == "refused"
    image = next(r for r in client.call("browser:network")["requests"] if r["type"] == "image")
    assert "box.network.allow" in image["error"] and not unlisted.visits


@pytest.mark.parametrize(("address", "answer"), [(SITE_ADDRESS, "ping"), (UNLISTED, "refused")])
def test_the_policy_judges_websockets(show, js, address, answer):
    with serve(lambda peer: peer.send(peer.recv()), address, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        show("")
        assert js(ECHO.format(f"ws://{address}:{server.socket.getsockname()[1]}")) == answer


def assert_webrtc_stays_in(client, site):
    with (
        closing(socket.socket(type=socket.SOCK_DGRAM)) as udp,
        socket.create_server((UNLISTED, 0)) as tcp,
    ):
        udp.bind((UNLISTED, 0))
        servers = [
            f"stun:{UNLISTED}:{udp.getsockname()[1]}",
            f"turn:{UNLISTED}:{tcp.getsockname()[1]}?transport=tcp",
        ]
        client.call("browser:navigate", url=site.add(""))
        gather = f"""const peer = new RTCPeerConnection(
                {{iceServers: [{{urls: {servers}, username: 'u', credential: 'c'}}]}});
            const found = [];
            peer.onicecandidate = event => event.candidate && found.push(event.candidate.candidate);
            peer.createDataChannel('x');
            await peer.setLocalDescription();
            await new Promise(done => setTimeout(done, 700));
            return found"""
        assert client.call("browser:evaluate", expression=gather)["value"] == []
        for server, on_event in (udp, lambda: udp.recv(1)), (tcp, tcp.accept):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                on_event()


def test_webrtc_does_not_go_round_the_proxy(client, site):
    assert_webrtc_stays_in(client, site)


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_chromium_asks_for_nothing_but_what_pages_do(site, full):
    program = Path(needs.program("chromium", "chromium")) if full else executable()
    asked = set()

    async def connect(host, port):
        asked.add(host)
        if host != SITE_ADDRESS:
            raise NotPermitted("Only the site.")
        return await anyio.connect_tcp(host, port)

    async def route(destination, request):
        return None

    async with aclosing(HostLimits(LimitsConfig())) as limits, open_background() as background:
        launcher = Launcher(program, BrowserSettings(), limits)
        context = PooledBrowser(launcher, background)
        context.assign(BrowserOptions(), None, SimpleNamespace(connect=connect, route=route))
        assert await context.wait_until_ready()
        page = context.first_tab.page
        await page.goto(site.add("<form><input name=email><input type=password></form>"))
        await page.fill("[name=email]", "mispeled")
        await anyio.sleep(5 if full else 1)
        await context.close()
        await launcher.driver.stop()
    assert asked == {SITE_ADDRESS}


def test_an_untrusted_certificate_is_accepted_only_by_the_session_that_asks(gateway, client):
    with serve_site(https=True) as site, gateway.connect() as lenient:
        url = site.add("<script>document.title = isSecureContext</script>")
        lenient.call("session:open", resource="browser", options={"ignore_https_errors": True})
        assert lenient.call("browser:navigate", url=url)["title"] == "true"
        site.visits.clear()
        message = client.error("browser:navigate", url=f"{site.origin}/strict").message
        assert "ERR_CERT_AUTHORITY_INVALID" in message and "ignore_https_errors" in message
        assert "/strict" not in site.visits


def test_host_files_stay_closed(client, show, js, tmp_path):
    file = tmp_path / "host.txt"
    file.write_text(SECRET)
    for url in (
        f"file://{file}",
        f" FILE://{file}",
        str(file),
        f"file:///workspace/..{file}",
        f"file:///workspace/%2e%2e{file}",
        f"view-source:file://{file}",
        "chrome://version",
        "about:version",
        "javascript:alert(1)",
    ):
        assert client.error("browser:navigate", url=url).code == -32005, url
    url = show(f"<iframe src='file://{file}'></iframe><a href='file://{file}'>go</a>")["url"]
    state = client.call("browser:click", selector="a")
    assert state["url"] == url and SECRET not in str(state)


def test_workspace_files_open_and_other_sites_cannot_read_them(client, show, js):
    client.sh("""mkdir 'my app'; cd 'my app'; echo 'document.title = "ran"' > app.js
        echo '<p>café</p><script type=module src=app.js></script>' > index.html""")
    for url in ("my app/index.html", "/workspace/my app/", "file:///workspace/my%20app/index.html"):
        state = client.call("browser:navigate", url=url)
        assert state["title"] == "ran" and "café" in state["snapshot"]
    assert state["url"] == "file:///workspace/my%20app/index.html"
    assert "No such file" in client.error("browser:navigate", url="absent.html").message
    script = f"{js('location.origin')}/my%20app/app.js"
    assert show(f"<title>t</title><script src='{script}'></script>")["title"] == "t"
    assert js(f"fetch('{script}').then(() => 'read', () => 'refused')") == "refused"
    client.sh("echo 'Private' > framed.html")
    framed = script.replace("my%20app/app.js", "framed.html")
    assert "may not read" in show(f"<iframe src='{framed}'></iframe>")["snapshot"]


def test_workspace_files_come_whole_and_fresh(client, js):
    client.sh("head -c 20000000 /dev/zero > model.bin; echo one > a.txt")
    client.sh("echo '<iframe src=a.txt></iframe><a href=a.txt download>Save</a>' > index.html")
    assert "one" in client.call("browser:navigate", url="index.html")["snapshot"]
    assert js("(await (await fetch('model.bin?v=1')).blob()).size") == 20_000_000
    assert js("(await fetch('model.bin', {method: 'HEAD'})).status") == 200
    assert js("(await fetch('%2e%2e%2fetc/passwd')).status") == 404
    client.sh("echo two > a.txt")
    assert "two" in client.call("browser:reload")["snapshot"]
    client.call("browser:click", selector="a")
    wait_for(lambda: client.call("browser:downloads")["downloads"])
    assert client.sh("cat downloads/a.txt") == "two\n"


def test_chromium_has_no_privilege_network_host_files_or_secrets(gateway):
    for process in chromium_processes(gateway):
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):  # a closed tab
            assert process.uids().real != 0
            devices = Path(f"/proc/{process.pid}/net/dev").read_text().splitlines()[2:]
            routes = Path(f"/proc/{process.pid}/net/route").read_text().splitlines()[1:]
            assert "lo:" in devices[0] and not routes
    browser = chromium_processes(gateway)[0]
    assert "PATH" in browser.environ() and SECRET not in str(browser.environ())
    assert os.path.exists(f"/proc/{browser.pid}/root/usr")
    assert not os.path.exists(f"/proc/{browser.pid}/root{gateway.directory}")


def listening_ports(gateway):
    connections = psutil.Process(gateway.process.pid).net_connections("tcp")
    return {c.laddr.port for c in connections if c.status == "LISTEN"} - {gateway.port}


def test_no_proxy_listens_on_the_host(gateway, show):
    show("")
    assert not listening_ports(gateway)


@pytest.mark.slow
def test_on_the_hosts_network_a_proxy_needs_its_password(tmp_path, site):
    config = browser_config(confinement="none", spare_contexts=0)
    with run_gateway(tmp_path, config) as gateway:
        with gateway.connect() as client:
            url = site.add("<title>through</title>")
            assert client.call("browser:navigate", url=url)["title"] == "through"
            assert_webrtc_stays_in(client, site)
            (port,) = listening_ports(gateway)
            visits = len(site.visits)
            for login in ("", "Proxy-Authorization: Basic c2Vzc2lvbjp4\r\n"):
                with socket.create_connection(("127.0.0.1", port)) as stranger:
                    stranger.sendall(f"GET {url} HTTP/1.1\r\nHost: x\r\n{login}\r\n".encode())
                    assert stranger.recv(100).startswith(b"HTTP/1.1 407")
            assert len(site.visits) == visits
            file = site.add("saved", headers={"Content-Disposition": "attachment; filename=f"})
            client.call("browser:navigate", url=file)
            (download,) = client.call("browser:downloads")["downloads"]
            assert client.sh(f"cat {download['path']}") == "saved"
        wait_for(lambda: not listening_ports(gateway))
