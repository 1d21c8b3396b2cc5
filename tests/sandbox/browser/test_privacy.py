"""What one session's browser holds, another's can't see, even on the same site."""

import os

import pytest

from tests.harness import run_gateway
from tests.rigs import needs
from tests.rigs.chromium import browser_config, processes

MARK = "marked-by-the-first-session"
EDITOR = f"""<textarea id=source>{MARK}</textarea><textarea id=target></textarea>
    <button id=command onclick="source.select(); document.execCommand('copy')">Copy</button>
    <button id=api onclick="navigator.clipboard.writeText(source.value)">Copy</button>"""


def js(session, code):
    return session.call("browser:evaluate", expression=code)["value"]


def press(session, selector, *keys):
    session.call("browser:click", selector=selector)
    for key in keys:
        session.call("browser:press", key=key)


def paste_by_keys(session):
    press(session, "#target", "Control+v")
    return js(session, "target.value")


def paste_by_middle_click(session):
    session.call("browser:click", selector="#target", button="middle")
    return js(session, "target.value")


def paste_by_api(session):
    return js(session, "navigator.clipboard.readText()")


CLIPBOARD_ROUTES = {
    "keys": (lambda s: press(s, "#source", "Control+a", "Control+c"), paste_by_keys),
    "cut": (lambda s: press(s, "#source", "Control+a", "Control+x"), paste_by_api),
    "execCommand": (lambda s: press(s, "#command"), paste_by_keys),
    "a Copy button": (lambda s: press(s, "#api"), paste_by_keys),
    "selection": (lambda s: press(s, "#source", "Control+a"), paste_by_middle_click),
}


@pytest.mark.parametrize("route", CLIPBOARD_ROUTES)
def test_the_clipboard_works_and_is_private(gateway, client, site, route):
    assert_clipboard_is_private(gateway, client, site, route)


@pytest.mark.slow
@pytest.mark.parametrize("confinement", ["bubblewrap", "none"])
def test_the_full_browsers_clipboard_is_private_too(tmp_path, site, confinement):
    program = needs.program("chromium", "chromium")
    config = browser_config(executable=program, confinement=confinement, element_timeout=30)
    with run_gateway(tmp_path, config) as gateway:
        for route in "a Copy button", "selection":
            with gateway.connect() as client:
                assert_clipboard_is_private(gateway, client, site, route)
                assert client.call("browser:screenshot")["width"] == 1280


def assert_clipboard_is_private(gateway, client, site, route):
    copy, paste = CLIPBOARD_ROUTES[route]
    url = site.add(EDITOR)
    client.call("browser:navigate", url=url)
    with gateway.connect() as first:
        first.call("browser:navigate", url=url)
        copy(first)
        assert paste(client) == ""
        first.call("browser:new_tab", url=url)
        assert paste(first) == MARK
    assert paste(client) == ""
    with gateway.connect() as later:
        later.call("browser:navigate", url=url)
        assert paste(later) == ""


#: For each store: a script that puts `mark` there, and one whose value shows it.
STORES = {
    "cookies": ("document.cookie = `a=${mark}`", "document.cookie"),
    "localStorage": ("localStorage.a = mark", "localStorage.a"),
    "IndexedDB": (
        "await new Promise(done => indexedDB.open(mark).onsuccess = done)",
        "indexedDB.databases()",
    ),
    "Cache Storage": ("await caches.open(mark)", "caches.keys()"),
    "private file system": (
        "await (await navigator.storage.getDirectory()).getFileHandle(mark, {create: true})",
        "Array.fromAsync((await navigator.storage.getDirectory()).keys())",
    ),
    "locks": (
        "await new Promise(held => navigator.locks.request(mark, () => new Promise(held)))",
        "navigator.locks.query()",
    ),
    "service workers": (
        "await navigator.serviceWorker.register('/empty.js', {scope: `/${mark}`})",
        "(await navigator.serviceWorker.getRegistrations()).map(each => each.scope)",
    ),
    "shared workers": (
        "(window.worker = new SharedWorker('/shared.js')).port.postMessage(mark)",
        """new Promise(done => { const {port} = new SharedWorker('/shared.js');
            port.onmessage = event => done(event.data); port.postMessage('') })""",
    ),
    "BroadcastChannel": (
        "(window.radio = new BroadcastChannel('a')).onmessage = () => radio.postMessage(mark)",
        """new Promise(done => { const radio = new BroadcastChannel('a');
            radio.onmessage = event => done(event.data); radio.postMessage('');
            setTimeout(done, 1000) })""",
    ),
}
SHARED_WORKER = """let heard = '';
    onconnect = ({ports: [port]}) => port.onmessage = e => port.postMessage(heard += e.data)"""


@pytest.fixture
def other(gateway):
    with gateway.connect() as session:
        yield session


@pytest.fixture
def on_one_page(client, other, site):
    url = site.add("<a download=file href='data:,saved'>Save</a>")
    for session in client, other:
        session.call("browser:navigate", url=url)


def test_storage_workers_and_channels_are_private(client, other, site, on_one_page):
    for path, code in ("/empty.js", ""), ("/shared.js", SHARED_WORKER):
        site.add(code, path=path, headers={"Content-Type": "text/javascript"})
    for name, (put, get) in STORES.items():
        js(client, f"const mark = '{MARK}'; {put}; return 0")
        assert MARK in str(js(client, get)), name
        assert MARK not in str(js(other, get)), name


def test_blob_urls_are_private(client, other, on_one_page):
    url = js(client, f"URL.createObjectURL(new Blob(['{MARK}']))")
    read = f"fetch('{url}').then(response => response.text(), () => null)"
    assert (js(client, read), js(other, read)) == (MARK, None)


def test_the_http_cache_is_private(client, other, site, on_one_page):
    url = site.add(MARK, path="/cached", headers={"Cache-Control": "max-age=600"})
    read = f"(await fetch('{url}')).text()"
    js(client, read)
    site.add("fresh", path="/cached")
    assert (js(client, read), js(other, read)) == (MARK, "fresh")


def test_logins_and_connections_are_private(client, other, site, on_one_page):
    site.add("", path="/in/", status=401, headers={"WWW-Authenticate": 'Basic realm="a"'})
    js(client, "const r = new XMLHttpRequest; r.open('GET', '/in/', false, 'u', 'p'); r.send()")
    for name, session in ("own", client), ("other", other):
        js(session, f"(await fetch('/in/{name}')).status")
    (own, own_port), (others, others_port) = site.requests["/in/own"], site.requests["/in/other"]
    assert own["Authorization"] and not others["Authorization"]
    assert own_port != others_port


def test_downloads_are_private(client, other, on_one_page):
    client.call("browser:click", selector="a")
    assert len(client.call("browser:downloads")["downloads"]) == 1
    assert other.call("browser:downloads")["downloads"] == []


def test_browsers_share_no_process_network_or_scratch_space(gateway, on_one_page):
    """Whatever else Chromium keeps (DNS, HSTS, permissions, drag data) is in one of these."""
    mains = [
        process
        for process in processes(gateway, "--remote-debugging-pipe")
        if "--type=" not in " ".join(process.cmdline()) and process.num_threads() > 1
    ]
    assert len(mains) >= 2
    for path in "ns/pid", "ns/net", "ns/ipc", "root/tmp", "root/dev/shm":
        found = [os.stat(f"/proc/{process.pid}/{path}") for process in mains]
        assert len({(each.st_dev, each.st_ino) for each in found}) == len(mains), path
