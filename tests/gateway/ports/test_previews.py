"""A preview carries HTTP into one box, for those who have its URL, while the session lasts."""

import hashlib
import http.client
import json
import re
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
from websockets import InvalidStatus

from gateway.ports.previews import MAX_CONNECTIONS, MAX_PREVIEWS
from tests.gateway.ports.visiting import seen, start_app, status, visit
from tests.harness import TOKEN, run_gateway, towline, wait_for


@pytest.fixture(scope="module")
def config():
    return {"server": {"allowed_origins": ["*"]}, "resources": {"bash": {}}}


@pytest.fixture(scope="module")
def urls(gateway):
    with gateway.connect() as owner:
        yield start_app(owner, 3000, 8000)


@pytest.fixture
def url(urls):
    return urls[0]


def answered_with(url, headers, request_headers=None, code=200):
    path = "/answer?" + urlencode([("status", code), *headers])
    with visit(url, path, headers=request_headers) as response:
        assert response.status == code
        return response.headers


def test_any_path_and_method_reaches_the_port(gateway, urls):
    assert re.fullmatch(rf"http://[a-z2-7]{{26}}\.localhost:{gateway.port}", urls[0])
    for path in "/", "/metrics", "/towline.js", "/mcp", "/a%2Fb//c?token=x&replica=y&a=+":
        assert seen(urls[0], path)["path"] == path
    assert seen(urls[1], method="PROPFIND").items() >= {"port": 8000, "method": "PROPFIND"}.items()


def test_a_connection_is_used_again_but_never_at_the_cost_of_an_answer(url):
    def count(most, method="GET"):
        with visit(url, f"/requests?{most}", method) as response:
            assert response.status == 200
            return int(response.read())

    wait_for(lambda: count(99) > 1)
    assert count(99, "POST") == 1
    assert [count(1) for _ in range(3)] == [1, 1, 1]  # the app hangs up on each second request
    assert status(url, "/requests?0") == 502


@pytest.mark.parametrize(("method", "body"), [("POST", b"{}"), ("GET", b"{}"), ("HEAD", None)])
def test_what_a_careless_app_leaves_of_one_request_is_no_part_of_the_next(url, method, body):
    with visit(url, "/careless", method, body=body) as response:
        response.read()
    assert status(url) == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_arrives_whole(url, chunked):
    pieces = [bytes([n]) * 300_000 for n in range(40)]
    body = iter(pieces) if chunked else b"".join(pieces)
    digest = hashlib.sha256(b"".join(pieces)).hexdigest()
    assert seen(url, method="POST", body=body)["sha256"] == digest


def test_one_connection_serves_previews_and_the_gateway_in_turn(gateway, urls):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port)
    for method, url in ("GET", urls[0]), ("HEAD", urls[0]), ("POST", urls[1]):
        connection.request(method, "/bytes?200000", headers={"Host": urlsplit(url).netloc})
        assert len(connection.getresponse().read()) == (0 if method == "HEAD" else 200_000)
    first = connection.sock
    connection.request("GET", "/healthz")
    assert connection.getresponse().read() == b"ok\n" and connection.sock is first
    connection.close()


def test_an_app_may_answer_before_the_body(gateway, url):
    with socket.create_connection(("127.0.0.1", gateway.port), 60) as raw:
        head = f"POST /refuse HTTP/1.1\r\nHost: {urlsplit(url).netloc}\r\nContent-Length: 999999"
        raw.sendall(f"{head}\r\n\r\nsome".encode())
        assert re.fullmatch(rb"HTTP/1.1 413.*too large", raw.makefile("rb").read(), re.S)


def test_an_http_1_0_server_s_body_ends_with_its_connection(url):
    with visit(url, "/old") as response:
        assert response.read() == b"until the end"


def test_a_visitor_who_expects_it_is_told_to_continue(gateway, url):
    with socket.create_connection(("127.0.0.1", gateway.port), 60) as raw:
        head = f"PUT / HTTP/1.1\r\nHost: {urlsplit(url).netloc}\r\nExpect: 100-continue"
        raw.sendall(f"{head}\r\nConnection: close\r\nContent-Length: 4\r\n\r\n".encode())
        with raw.makefile("rb") as reader:
            assert reader.readline().startswith(b"HTTP/1.1 100")
            raw.sendall(b"body")
            assert hashlib.sha256(b"body").hexdigest().encode() in reader.read()


def test_after_a_restore_the_url_leads_to_the_new_box(client):
    checkpoint = client.call("session:checkpoint")["checkpoint"]
    [url] = start_app(client, 3000)
    with visit(url, "/events") as response:
        client.call("session:restore", checkpoint=checkpoint)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    assert status(url) == 502
    assert start_app(client, 3000) == [url] and status(url) == 200
    client.call("session:restore", checkpoint=checkpoint)  # while that connection is idle
    assert status(url) == 502


def is_probed(visitor):
    """Whether the gateway's end of a connection has the kernel's keep-alive timer running."""
    ends = [f"0100007F:{end[1]:04X}" for end in (visitor.getpeername(), visitor.getsockname())]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return any(row[1:3] == ends and row[5].startswith("02:") for row in rows)


def test_an_upgrade_carries_bytes_both_ways(gateway, url):
    with socket.create_connection(("127.0.0.1", gateway.port), 60) as raw:
        head = f"GET /echo HTTP/1.1\r\nHost: {urlsplit(url).netloc}\r\nUpgrade: websocket"
        raw.sendall(f"{head}\r\nConnection: Upgrade\r\n\r\nearly ".encode())
        with raw.makefile("rb") as reader:
            assert reader.readline().startswith(b"HTTP/1.1 101")
            assert b"Upgrade: websocket\r\n" in list(iter(reader.readline, b"\r\n"))
            raw.sendall(b"late\n")
            assert reader.readline() == b"hello early late\n"
        wait_for(lambda: is_probed(raw))  # so it would be dropped if it vanished


@pytest.mark.parametrize("ending", ["finish", "crash", "port:close", "session:reset", "drop"])
def test_a_stream_flows_at_once_and_a_cut_one_never_looks_whole(client, ending):
    [url] = start_app(client, 3000)
    with visit(url, "/events") as response:
        assert response.readline() == b"first\n"
        if ending in ("finish", "crash"):
            client.sh(f"echo {ending} > next")
        elif ending == "drop":
            client.drop()
        else:
            client.call(ending, **({"port": 3000} if ending == "port:close" else {}))
        if ending == "finish":
            assert response.read() == b"last\n"
        else:
            with pytest.raises(http.client.IncompleteRead):
                response.read()
    assert status(url, "/healthz") == (200 if ending in ("finish", "crash") else 404)


def test_the_app_sees_localhost_and_nothing_of_the_visitor(urls):
    sent = {"Origin": urls[1], "Referer": f"{urls[0]}/a?b", "X-Forwarded-For": "192.0.2.7"}
    sent |= {"Cookie": "a=1", "Authorization": "Basic eA==", "Accept-Encoding": "br"}
    sent |= {"X-Real-IP": "192.0.2.7", "Expected-Version": "3"}
    assert seen(urls[0], headers=sent)["headers"] == {
        "expected-version": "3",
        "host": "localhost:3000",
        "origin": "http://localhost:8000",
        "referer": "http://localhost:3000/a?b",
        "cookie": "a=1",
        "authorization": "Basic eA==",
        "accept-encoding": "br",
    }


def test_keep_host_shows_the_app_its_real_address(client):
    [url] = start_app(client, 3000)
    assert client.call("port:expose", port=3000, keep_host=True)["url"] == url
    headers = seen(url, headers={"Origin": url})["headers"]
    assert (f"http://{headers['host']}", headers["origin"]) == (url, url)


def test_redirects_and_cors_name_the_preview(urls):
    for header, value, expected in [
        ("Location", "http://localhost:3000/in?a=1", f"{urls[0]}/in?a=1"),
        ("Location", "http://127.0.0.1:8000", urls[1]),
        ("Location", "http://localhost:30001/", "http://localhost:30001/"),
        ("Location", "/relative", "/relative"),
        ("Access-Control-Allow-Origin", "http://localhost:8000", urls[1]),
    ]:
        assert answered_with(urls[0], [(header, value)], code=302)[header] == expected


def test_headers_that_forbid_framing_or_reach_further_are_dropped(url):
    dropped = [("X-Frame-Options", "DENY"), ("X-Accel-Redirect", "/"), ("Clear-Site-Data", '"*"')]
    policy = "Content-Security-Policy", "img-src 'self'; frame-ancestors 'none'; base-uri 'none'"
    cookies = [("Set-Cookie", "a=1; Domain=localhost; HttpOnly"), ("Set-Cookie", "b=é")]
    headers = answered_with(url, [*dropped, policy, *cookies], code=299)
    assert not [name for name, _ in dropped if name in headers]
    assert headers[policy[0]] == "img-src 'self'; base-uri 'none'"
    assert headers.get_all("Set-Cookie") == ["a=1; HttpOnly", "b=é".encode().decode("latin-1")]
    assert headers["Referrer-Policy"] == "same-origin"


def test_a_preview_page_reaches_neither_the_gateway_nor_another_session(gateway, client, url):
    [other] = start_app(client, 3000)
    with pytest.raises(InvalidStatus, match="403"):
        gateway.connect(origin=other)  # though `allowed_origins` is "*"
    for header in "Origin", "Referer":
        headers = {header: other, "Authorization": f"Bearer {TOKEN}"}
        assert gateway.get("/metrics", headers)[0] == status(url, headers=headers) == 403
    with gateway.connect(origin="http://my-ui.localhost:5173") as welcome:
        assert welcome.call("port:list") == {"ports": []}


def test_a_port_where_no_web_server_listens_is_named(client, url):
    with visit(client.call("port:expose", port=4000)["url"]) as response:
        assert response.status == 502 and b"port 4000" in response.read()
    assert status(url, "/junk") == 502
    assert status(url, "http://example.com/") == 400


@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-x\r\n\r\n"])
def test_a_server_that_speaks_or_hangs_up_before_it_is_asked_gives_502(client, greeting):
    code = f"""
import socket
listener = socket.create_server(("127.0.0.1", 4001))
print("listening", flush=True)
while True:
    with listener.accept()[0] as visitor:
        visitor.send({greeting})
"""
    job = client.call("bash:start", command=f"python3 -c {shlex.quote(code)}")["job"]
    client.call("bash:read", job=job, pattern="listening")
    url = client.call("port:expose", port=4001)["url"]
    with ThreadPoolExecutor(8) as pool:  # busy, the gateway hears of both at once
        assert set(pool.map(status, [url] * 200)) == {502}


def test_listing_and_closing(client):
    first = client.call("port:expose", port=1)
    assert client.call("port:list") == {"ports": [first]}
    assert [client.call("port:close", port=1)["closed"] for _ in range(2)] == [True, False]
    assert client.call("port:expose", port=1)["url"] != first["url"]
    for port in range(2, MAX_PREVIEWS + 1):
        client.call("port:expose", port=port)
    assert client.error("port:expose", port=9000).code == -32004
    client.call("session:reset")
    assert client.call("port:list") == {"ports": []}


def test_viewers_and_narrow_tickets_get_no_url(gateway, client):
    id = client.call("session:info")["id"]
    for terms in {"watch": id}, {"tools": ["bash:*"]}:
        with gateway.connect(token=client.call("ticket:create", **terms)["ticket"]) as holder:
            watch = holder.start("session:watch")
            holder.next_event(watch)
            url = client.call("port:expose", port=3000)["url"]
            client.sh("true")
            assert "may not" in holder.error("port:expose", port=3000).message
            assert "may not" in holder.error("port:list").message
            assert url not in json.dumps(holder.events(watch)) + gateway.log


def test_one_session_s_visitors_leave_room_for_another_s(gateway, client, url):
    listen = "s = __import__('socket').create_server(('', 3000), backlog=999); print(1); input()"
    job = client.call("bash:start", command=f'python3 -c "{listen}"')["job"]
    client.call("bash:read", job=job, pattern="1")
    crowded = client.call("port:expose", port=3000)["url"]
    unanswered = client.call("port:expose", port=1)["url"]
    with ExitStack() as visitors:
        for _ in range(MAX_CONNECTIONS):
            raw = visitors.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
            raw.sendall(f"GET / HTTP/1.1\r\nHost: {urlsplit(crowded).netloc}\r\n\r\n".encode())
        client.sh("true")
        assert (status(unanswered), status(url)) == (503, 200)
    wait_for(lambda: status(unanswered) == 502)


def test_a_remote_gateway_needs_a_domain(gateway, tmp_path):
    with socket.create_connection(("127.0.0.1", gateway.port)) as raw:
        gateway_url, gateway.url = gateway.url, "ws://gateway.example"
        try:
            with gateway.connect(sock=raw) as client:
                assert "server.preview_url" in client.error("port:expose", port=3000).message
        finally:
            gateway.url = gateway_url

    server = {"preview_url": "https://*.previews.example", "replica": "one"}
    with (
        run_gateway(tmp_path, {"server": server, "resources": {"bash": {}}}) as remote,
        remote.connect() as client,
    ):
        [url] = start_app(client, 3000)
        assert re.fullmatch(r"https://[a-z2-7]{26}-one\.previews\.example", url)
        assert seen(url, port=remote.port)["port"] == 3000
        assert remote.get("/healthz", {"Origin": url})[0] == 403
    assert "previews.example can set cookies" in towline(tmp_path, "doctor").stdout
