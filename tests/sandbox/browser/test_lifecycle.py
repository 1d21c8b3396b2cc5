"""Starting, crashing, hanging, limits and ending."""

import shutil
import subprocess
import sys
import threading
import time

import pytest

from tests.harness import ROOT, alive, run_gateway, wait_for
from tests.rigs.chromium import browser_config, executable, kill, processes


@pytest.fixture(scope="module")
def config():
    return browser_config(
        spare_contexts=0, max_tabs=2, element_timeout=1, max_download_mb=128, max_heap_mb=64
    )


def start_hanging(client, site):
    """Start a call that never ends, and return once it is under way."""
    mark = f"/mark{len(site.visits)}"
    code = f"const r = new XMLHttpRequest; r.open('GET', '{mark}', false); r.send(); for (;;);"
    call = client.start("browser:evaluate", expression=code, timeout=100)
    wait_for(lambda: mark in site.visits)
    return call


def test_importing_the_backend_imports_nothing_heavy():
    code = "import sys, sandbox.server.backends.resources.browser; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"playwright", "PIL", "selectolax"} & set(modules)


@pytest.mark.slow
def test_a_hung_page_holds_up_nobody_and_goes_with_its_session(gateway, client, site, show):
    show("")
    start_hanging(client, site)
    with gateway.connect() as other:
        assert other.call("browser:navigate", url=site.add("<title>ok</title>"))["title"] == "ok"
    client.drop()
    wait_for(lambda: not processes(gateway, "--type=renderer"))


def script(site, code):
    return site.add(code, headers={"Content-Type": "text/javascript"})


@pytest.mark.parametrize("flood", ["log(n)", "history.replaceState(0, '', `#${n}`)"])
@pytest.mark.slow
def test_a_page_that_floods_the_browser_holds_up_nobody(gateway, client, site, show, js, flood):
    show("")
    js(f"setTimeout(() => {{ const log = console.log; for (let n = 0; ; n++) {flood} }})")
    time.sleep(1)  # long enough to queue minutes of work
    with gateway.connect() as other:
        assert other.call("browser:navigate", url=site.add("<title>ok</title>"))["title"] == "ok"
    assert show("<title>left</title>")["title"] == "left"


@pytest.mark.parametrize("depth", [1, 2])
def test_a_workers_log_is_rationed(client, site, show, js, depth):
    # It is busy from its first line on, and logs once it sees the ration or gives up on that.
    code = """while (`${console.log}`.includes('log()') && performance.now() < 20000);
        for (let n = 0; n < 20000; n++) console.log(n);
        postMessage(6 * 7)"""
    for _ in range(depth - 1):
        code = f"new Worker('{script(site, code)}').onmessage = event => postMessage(event.data)"
    show("")
    start = f"new Worker('{script(site, code)}').onmessage = event => done(event.data)"
    assert js(f"new Promise(done => {start})") == 42
    messages = wait_for(lambda: client.call("browser:console")["messages"])
    assert int(messages[0]["text"]) < 10_000  # or it would be one of the last 200


def test_uncaught_errors_are_rationed(client, show, js):
    show("<script>for (let n = 0; n < 5000; n++) reportError(new Error(`number ${n}.`))</script>")
    errors = "".join(client.call("browser:console")["errors"])
    assert "number" in errors and not ("number 4998." in errors and "number 4999." in errors)


def test_every_kind_of_worker_still_starts(client, js):
    client.sh("""echo '<p>' > index.html; echo 'postMessage(1)' > plain.js; touch empty.js
        echo 'onconnect = event => event.ports[0].postMessage(1)' > shared.js""")
    client.call("browser:navigate", url="index.html")
    assert js("""const heard = port => new Promise(done => port.onmessage = done);
        new Worker('plain.js').terminate();
        await heard(new Worker('plain.js', {type: 'module'}));
        await heard(new SharedWorker('shared.js').port);
        await new AudioContext().audioWorklet.addModule('empty.js');
        await CSS.paintWorklet.addModule('empty.js');
        await navigator.serviceWorker.register('empty.js');
        return Boolean((await navigator.serviceWorker.ready).active)""")


def test_a_page_that_hangs_while_loading_is_stopped(client, site, show):
    url = site.add("<script>for (;;);</script>")
    assert client.error("browser:navigate", url=url, timeout=1).code == -32002
    assert show("<title>ok</title>")["title"] == "ok"


def test_a_slow_server_times_out_and_a_slow_image_does_not(client, site, show):
    gate = threading.Event()
    slow = site.add("", gate=gate)
    assert client.error("browser:navigate", url=slow, timeout=0.3).code == -32002
    state = show(f"<h1>Early</h1><img src='{slow}'>", timeout=5)
    assert state["loading"] and "Early" in state["snapshot"]
    gate.set()


@pytest.mark.parametrize(
    "victim", ["--type=renderer", "--type=zygote", "--remote-debugging-pipe", "run-driver"]
)
def test_after_a_crash_the_call_fails_clearly_and_the_next_works(
    gateway, client, site, show, victim
):
    show("")
    watch = client.start("browser:watch")
    client.next_event(watch)
    call = start_hanging(client, site)
    kill(processes(gateway, victim))
    assert "crashed" in client.failure(call).message
    state = show("<title>again</title><body bgcolor=red>")
    assert state["title"] == "again"
    assert "crash" in [event["type"] for event in state["events"]]
    while client.next_event(watch)["data"]["url"] != state["url"]:
        pass


def test_an_element_that_cannot_be_used_says_why(client, show):
    show("<button disabled>a</button>")
    assert "not enabled" in client.error("browser:click", selector="button").message
    assert "no element matches" in client.error("browser:click", selector="nav").message


def test_tabs_are_limited(client, show, js):
    show("")
    js("for (let n = 0; n < 4; n++) open()")
    wait_for(lambda: len(client.call("browser:tabs")["tabs"]) == 2)
    assert client.error("browser:new_tab").code == -32004
    assert len(client.call("browser:tabs")["tabs"]) == 2


def test_a_page_that_hoards_memory_crashes_alone(client, show):
    show("")
    hoard = "const all = []; for (let n = 0; n < 200; n++) all.push(Array(1e6).fill(0.5)); 0"
    assert "crashed" in client.error("browser:evaluate", expression=hoard).message
    assert show("<title>ok</title>")["title"] == "ok"


def test_downloads_are_limited(client, site):
    file = site.add(bytes(129 * 2**20), headers={"Content-Disposition": "attachment"})
    client.call("browser:navigate", url=file)
    (download,) = client.call("browser:downloads", timeout=100)["downloads"]
    site.pages.clear()
    assert download["state"] == "failed" and "max_download_mb" in download["error"]


@pytest.mark.slow
def test_chromium_from_playwrights_cache_dies_with_a_killed_gateway(tmp_path, open_path, site):
    cached = tmp_path / "cache/chromium_headless_shell-1/linux/chrome-headless-shell"
    cached.parent.mkdir(parents=True)
    cached.write_text(f'#!/bin/sh\nexec {executable()} --from-the-cache "$@"\n')
    cached.chmod(0o755)
    scratch = tmp_path / ("too-long-for-a-socket" * 6)
    scratch.mkdir()
    (open_path / "bwrap").symlink_to(shutil.which("bwrap"))
    env = {"PATH": open_path, "PLAYWRIGHT_BROWSERS_PATH": tmp_path / "cache", "TMPDIR": scratch}
    with run_gateway(tmp_path, browser_config(), env=env) as gateway, gateway.connect() as client:
        client.call("browser:navigate", url=site.add(""))
        start_hanging(client, site)
        assert processes(gateway, "--from-the-cache")
        everything = gateway.descendants()
        gateway.process.kill()
        wait_for(lambda: not alive(everything))
    assert not list(scratch.iterdir())


def test_a_missing_chromium_is_named(tmp_path):
    config = {"resources": {"browser": {"config": {"executable": "/no/chromium"}}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        failure = client.error("browser:snapshot")
    assert failure.code == -32003 and "/no/chromium" in failure.message


def test_a_list_that_never_gets_an_option_names_those_it_has(client, show):
    show("<select><option>Food<option value=t>Travel</select>")

    def refusal():
        return client.error("browser:select", selector="select", values="travel").message

    wait_for(lambda: "['Food', 'Travel']" in refusal())  # a loaded machine may not get that far


def test_a_chromium_that_cannot_start_is_named_and_leaves_nothing(tmp_path):
    with run_gateway(tmp_path, browser_config(executable="false")) as gateway:
        with gateway.connect() as client:
            failure = client.error("browser:snapshot")
        assert failure.code == -32003 and "did not start" in failure.message
        wait_for(lambda: not processes(gateway, "run-driver"))


def test_webgl_draws(show, js):
    show("")
    assert js("""const gl = document.createElement('canvas').getContext('webgl');
        const pixel = new Uint8Array(4);
        gl.clearColor(0, 1, 0, 1);
        gl.clear(gl.COLOR_BUFFER_BIT);
        gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, pixel);
        return [...pixel]""") == [0, 255, 0, 255]
