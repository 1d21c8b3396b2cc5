import gzip
import itertools

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from sandbox.content.text import part_of
from tests.harness import run_gateway, wait_for
from tests.sandbox.documents.samples import SCAN, make_docx, make_pdf
from tests.sandbox.egress.origin import Origin, certify

AUTHORITY = trustme.CA()
HTML = {"Content-Type": "text/html"}
PAGE = b'<title>Tides</title><h1>High</h1><a href="low">Low</a>'
MIB = 2**20

routes = {}


def respond(request):
    route = routes[request.path]
    return route(request) if callable(route) else request.reply(*route)


@pytest.fixture(scope="module")
def site():
    with Origin(respond) as server:
        yield server


@pytest.fixture(scope="module")
def secure():
    with Origin(respond, certify(AUTHORITY)) as server:
        yield server


@pytest.fixture(scope="module")
def impostor():
    with Origin(respond, certify(AUTHORITY, "other.example")) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(site, secure, impostor, tmp_path_factory):
    directory = tmp_path_factory.mktemp("visit")
    AUTHORITY.cert_pem.write_to_path(directory / "ca.pem")
    allow = [server.authority for server in (site, secure, impostor)]
    config = {
        "box": {"network": {"mode": "allowlist", "allow": allow}},
        "apis": {"visit": {"page_chars": 1000, "max_download_mb": 1}},
    }
    env = {"SSL_CERT_FILE": str(directory / "ca.pem")}
    with run_gateway(directory, config, env=env) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def put(site, request):
    """Serve a body (or call a function) at a new URL."""
    numbers = itertools.count()

    def put(body, headers=None, status=200):
        path = f"/{request.node.originalname}/{next(numbers)}"
        routes[path] = body if callable(body) else (body, status, headers)
        return site.url + path

    return put


def test_a_page_over_https_with_no_scheme_given(client, secure):
    routes["/t%C3%AFde%20s/"] = gzip.compress(PAGE), 200, HTML | {"Content-Encoding": "gzip"}
    content = f"# High\n\n[Low]({secure.url}/t%C3%AFde%20s/low)"
    assert client.call("visit", url=f" {secure.authority}/tïde s/") == {
        "url": f"{secure.url}/t%C3%AFde%20s/",
        "title": "Tides",
        "content": content,
        "total_chars": len(content),
        "next_offset": None,
    }


def test_a_wrong_certificate_is_refused(client, impostor):
    assert "certificate" in client.error("visit", url=impostor.url).message
    assert impostor.seen == []


@pytest.mark.parametrize(
    ("body", "kind", "content"),
    [
        (
            make_pdf("one", "", "three", SCAN),
            "binary/octet-stream",
            "[Page 1]\n\none\n\n[Page 3]\n\nthree\n\n[Page 4]\n\n[Only a picture, which needs OCR]",
        ),
        (
            make_pdf(SCAN, typed_on_scans="Paid"),
            "application/pdf",
            "[Page 1]\n\n[Only a picture, which needs OCR]\nPaid",
        ),
        ("<p>Привет".encode("koi8-r"), "text/html; charset=KOI8-R", "Привет"),
        (b"<!DOCTYPE html><b>a</b>", "", "**a**"),
        (b"<html>\r\n <b>", "text/plain", "<html>\n <b>"),
        ("a,é".encode("utf-16"), "text/csv", "a,é"),
        (b'{"a": "<b>"}', "application/json", '{"a": "<b>"}'),
        (b"", "text/plain", ""),
    ],
    ids=["pdf", "typed-on scan", "charset", "unlabelled", "source", "utf-16", "json", "empty"],
)
def test_kinds_of_document(client, put, body, kind, content):
    assert client.call("visit", url=put(body, {"Content-Type": kind}))["content"] == content


def test_parts_fit_together_though_the_page_changes(gateway, client, put):
    text = "".join(f"Line {n} of the tide table.\n" for n in range(300))
    versions = iter([text, "changed " * 1000])
    url = put(lambda request: request.reply(next(versions).encode()))
    parts, offset = [], 0
    while offset is not None:
        parts.append((part := client.call("visit", url=url, offset=offset))["content"])
        offset = part["next_offset"]
    assert "".join(parts) == text
    assert all(len(part) <= 1000 and part.endswith("\n") for part in parts)
    assert client.error("visit", url=url, offset=len(text) + 1).code == -32602
    with gateway.connect() as neighbour:
        assert neighbour.call("visit", url=url, offset=8)["content"].startswith("changed")


@given(st.text("a .\n。"), st.integers(1, 20))
def test_a_part_is_never_empty_or_too_long(text, max_chars):
    parts, offset = [], 0
    while offset is not None:
        part, offset = part_of(text, offset, max_chars)
        assert len(part) <= max_chars and (part or not text)
        parts.append(part)
    assert "".join(parts) == text


def test_cookies_last_through_redirects_and_no_longer(client, put):
    last = put(lambda request: request.reply(request.headers.get("Cookie", "none").encode()))
    visited = client.call("visit", url=put(b"", {"Location": last, "Set-Cookie": "a=1"}, 302))
    assert (visited["url"], visited["content"]) == (last, "a=1")
    assert client.call("visit", url=last)["content"] == "none"


def test_every_redirect_obeys_the_policy(client, put):
    with Origin(respond) as unlisted:
        for url in unlisted.url, put(b"", {"Location": unlisted.url}, 302):
            failure = client.error("visit", url=url)
            assert (failure.code, unlisted.authority in failure.message) == (-32005, True)
        assert unlisted.seen == []


def endless(request):
    request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
    for _ in range(1000):
        request.wfile.write(b"a" * MIB)


def cut_short(request):
    request.reply(b"half", headers={"Content-Length": 8})
    request.close_connection = True


def in_circles(request):
    request.reply(status=302, headers={"Location": request.path})


GZIP = {"Content-Encoding": "gzip"}
TROUBLES = {
    "announced": ((b"", {"Content-Length": MIB + 1}), -32004, "max_download_mb"),
    "endless": ((endless,), -32004, "max_download_mb"),
    "bomb": ((gzip.compress(bytes(MIB)) * 900, GZIP), -32004, "max_download_mb"),
    "circles": ((in_circles,), -32004, "max_redirects"),
    "cut short": ((cut_short,), -32001, "broke off"),
    "cut gzip": ((gzip.compress(PAGE)[:-9], GZIP), -32001, "damaged gzip"),
    "brotli": ((b"?", {"Content-Encoding": "br"}), -32001, "sent br data"),
    "missing": ((PAGE, HTML, 404), -32001, "404 Not Found"),
    "busy": ((b"", {"Retry-After": "900"}, 429), -32001, "again in 900 s"),
    "picture": ((b"\x89PNG\0\0", {"Content-Type": "image/png"}), -32001, "image/png"),
    "script only": ((b"<script>draw()</script>", HTML), -32001, "browser"),
    "bad pdf": ((b"%PDF-1.7 ...",), -32001, "damaged"),
    "to a file": ((b"", {"Location": "file:///nothing"}, 302), -32602, "Only http"),
    "to nonsense": ((b"", {"Location": "http://a:b/"}, 302), -32001, "not a URL"),
}


@pytest.mark.parametrize("name", TROUBLES)
def test_trouble_is_named(client, put, name):
    served, code, words = TROUBLES[name]
    failure = client.error("visit", url=put(*served))
    assert (failure.code, words in failure.message) == (code, True), failure.message


@pytest.mark.parametrize(
    "url",
    [
        "",
        "file:///nothing",
        "data:,a",
        "http://",
        "http://[",
        "http://a b/",
        "http://a:99999",
        "a\nb",
    ],
)
def test_a_bad_url_is_invalid_params(client, url):
    assert client.error("visit", url=url).code == -32602


PROBE = """
import gc
from sandbox.server.backends.tools import register_api_tool
from sandbox.server.backends.tools import visit
from sandbox.server.core.session import Session

@register_api_tool("sessions")
async def sessions():
    gc.collect()
    return sum(type(each) is Session for each in gc.get_objects())

@register_api_tool("kept")
async def kept():
    gc.collect()
    return sum(len(each.kept) for each in visit._states)
"""


def test_a_kept_connection_does_not_keep_its_session_in_memory(tmp_path, site, put):
    (tmp_path / "probe.py").write_text(PROBE)
    network = {"mode": "allowlist", "allow": [site.authority]}
    config = {"box": {"network": network}, "plugins": ["probe"], "apis": {"visit": {}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as watcher:
        watcher.call("visit", url=put(b"first"))  # it starts what all sessions share
        for _ in range(10):
            with gateway.connect() as client:
                client.call("visit", url=put(b"text"))
        wait_for(lambda: watcher.call("sessions") < 5)


def test_kept_documents_are_few_and_go_with_the_session(tmp_path, site, put):
    (tmp_path / "probe.py").write_text(PROBE)
    network = {"mode": "allowlist", "allow": [site.authority]}
    config = {"box": {"network": network}, "plugins": ["probe"], "apis": {"visit": {}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as watcher:
        with gateway.connect() as client:
            for _ in range(10):
                client.call("visit", url=put(b"a" * 30_000))
            assert watcher.call("kept") == 8
            client.call("visit", url=put(b"a" * 10_000_001))
            assert watcher.call("kept") == 1
        wait_for(lambda: watcher.call("kept") == 0, 20)


def test_an_office_file_is_read_whatever_the_server_calls_it(client, put):
    url = put(make_docx(), {"Content-Type": "application/octet-stream"})
    visited = client.call("visit", url=url)
    assert visited["title"] == "Travel" and visited["content"].startswith("# Oslo\n\n## Parking")
