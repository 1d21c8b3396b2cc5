"""A browser is held to its own limits, and the loss of a part of it is its loss alone."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from websockets.exceptions import InvalidStatus

from sandbox.server.backends.resources.browser.chromium.driver_guard import DriverGuard
from sandbox.server.backends.resources.browser.chromium.instance import Chromium
from tests.harness import RpcFailure, run_gateway, towline_command, wait_for
from tests.rigs import needs
from tests.rigs.chromium import browser_config, kill, processes
from tests.sandbox.limits.hosts import require_cgroups, with_cgroups, without_cgroups

MAX_SESSIONS = 12
WAIT = "new Promise(done => setTimeout(done, 90_000))"
TYPED_ARRAYS = "window.all = []; for (let n = 0; n < 18; n++) all.push(new Uint8Array(1e8).fill(1))"
#: Chromium keeps these in its main process, and not in the page's.
CACHES = """const cache = await caches.open('a'), piece = new Uint8Array(2e7).fill(1);
    for (let n = 0; n < 90; n++) await cache.put(`/${n}`, new Response(piece))"""
WORKERS = """const code = URL.createObjectURL(new Blob(['postMessage(0); while ({busy});']));
    window.all = Array.from({{length: {count}}}, () => new Worker(code));
    await Promise.all(all.map(worker => new Promise(done => worker.onmessage = done)))"""


@contextmanager
def limited_gateway(directory, host=with_cgroups, limits=None, **settings):
    config = browser_config(**{"spare_contexts": 0, "default_timeout": 100} | settings)
    config["box"]["limits"] = {"memory_mb": 400} | (limits or {})
    config["server"] = {"max_sessions": MAX_SESSIONS}
    with run_gateway(directory, config, command=host(towline_command())) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with limited_gateway(tmp_path_factory.mktemp("gateway")) as running:
        require_cgroups(running)
        yield running


@contextmanager
def bystander_of(gateway, site):
    """A session whose page must outlive the block, and hear of no crash."""
    with gateway.connect() as bystander:
        bystander.call("browser:navigate", url=site.add("<script>kept = 42</script>"))
        yield bystander
        assert bystander.call("browser:evaluate", expression="kept") == {"value": 42, "events": []}


def crash_after_recovery(session, site):
    """Check that the next call works, and return what its `crash` events say."""
    state = session.call("browser:navigate", url=site.add("<title>again</title>"))
    assert state["title"] == "again"
    messages = [event["message"] for event in state["events"] if event["type"] == "crash"]
    assert messages
    return " ".join(messages)


def assert_stopped_at(limit, script, gateway, site):
    with bystander_of(gateway, site), gateway.connect() as greedy:
        greedy.call("browser:navigate", url=site.add(""))
        failure = greedy.error("browser:evaluate", expression=f"{script}; await {WAIT}")
        assert failure.code == -32004 and limit in failure.message, failure.message
        assert limit in crash_after_recovery(greedy, site)


@pytest.mark.parametrize("hoard", [TYPED_ARRAYS, CACHES], ids=["typed arrays", "caches"])
def test_memory_is_limited(gateway, site, hoard):
    assert_stopped_at("box.limits.memory_mb", hoard, gateway, site)


@pytest.mark.slow
def test_memory_is_limited_without_cgroups(tmp_path, site):
    needs.root("hide the cgroups")
    with limited_gateway(tmp_path, without_cgroups) as gateway:
        assert_stopped_at("box.limits.memory_mb", TYPED_ARRAYS, gateway, site)


@pytest.mark.slow
def test_threads_are_limited(tmp_path, site):
    with limited_gateway(tmp_path, limits={"memory_mb": 2048, "processes": 150}) as gateway:
        require_cgroups(gateway)
        assert_stopped_at("box.limits.processes", WORKERS.format(busy=0, count=200), gateway, site)


@pytest.mark.slow
def test_a_page_cannot_fill_the_driver(tmp_path, site):
    flood = "const text = 'x'.repeat(2e7); for (let n = 0; n < 30; n++) console.log(text + n)"
    with limited_gateway(tmp_path, limits={"memory_mb": 4096}) as gateway:
        assert_stopped_at("MB of console messages", flood, gateway, site)


async def test_a_browser_that_only_relays_is_not_charged_for_a_neighbours_logging():
    """One streams large pictures all the while that the other slowly fills the driver."""
    megabyte, size = 2**20, SimpleNamespace(rss=2**27)

    def browser():
        tree = SimpleNamespace(sent=0, driver=SimpleNamespace(memory_info=lambda: size))
        tree.bytes_sent = lambda: tree.sent
        return Chromium(None, {}, tree, None, None, None)

    guard, viewer, logger = DriverGuard(), browser(), browser()
    with guard.watching(viewer), guard.watching(logger):
        for _ in range(15):
            viewer.processes.sent += 200 * megabyte
            viewer.relayed_bytes += 200 * megabyte
            logger.processes.sent += 20 * megabyte
            size.rss += 20 * megabyte
            await guard.check()
    assert not viewer.gone.is_set()
    assert "console messages" in logger.limit


def cpu_seconds(found):
    return sum(sum(process.cpu_times()[:2]) for process in found)


def test_24_busy_workers_get_no_more_cpu_than_a_neighbours_one_loop(gateway, site):
    def start(session, script):
        before = processes(gateway, "--type=renderer")
        session.call("browser:navigate", url=site.add(""))
        session.call("browser:evaluate", expression=script)
        return [each for each in processes(gateway, "--type=renderer") if each not in before]

    with gateway.connect() as modest, gateway.connect() as greedy:
        one = start(modest, WORKERS.format(busy=1, count=1))
        many = start(greedy, WORKERS.format(busy=1, count=24))
        core = [min(os.sched_getaffinity(0))]  # so that they compete on a machine of any size
        for process in one + many:
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, core)
        before = cpu_seconds(one), cpu_seconds(many)
        wait_for(lambda: cpu_seconds(one + many) - sum(before) > 1)
        assert cpu_seconds(many) - before[1] < 4 * (cpu_seconds(one) - before[0])


@pytest.mark.slow
def test_sessions_that_leave_at_once_do_not_pile_up_browsers(tmp_path, site):
    def admitted():
        with suppress(InvalidStatus):  # the gateway is full
            return gateway.connect()

    def come_and_go(pause):
        with wait_for(admitted) as session:
            session.start("browser:navigate", url=url)
            time.sleep(pause)

    def renderers():
        return len(processes(gateway, "--type=renderer"))

    url, most = site.add(""), 0
    with limited_gateway(tmp_path, spare_contexts=2) as gateway, ThreadPoolExecutor(10) as pool:
        idle = len(gateway.descendants())
        visits = [pool.submit(come_and_go, n % 4 / 100) for n in range(40)]
        while not all(visit.done() for visit in visits):
            most = max(most, renderers())
            time.sleep(0.1)
        assert all(visit.exception() is None for visit in visits)
        assert most <= MAX_SESSIONS + 2
        wait_for(lambda: renderers() == 2 and len(gateway.descendants()) <= idle)


@pytest.mark.slow
def test_the_loss_of_any_process_is_noticed_and_mended(gateway, site):
    def family():
        return sorted(set(gateway.descendants()) - others, key=lambda process: process.pid)

    wait_for(lambda: not processes(gateway, "--remote-debugging-pipe"))
    with bystander_of(gateway, site), gateway.connect() as session:
        others = set(gateway.descendants())
        session.call("browser:navigate", url=site.add(""))
        for index in range(len(family())):
            victim = family()[index]
            call = session.start("browser:evaluate", expression=WAIT)
            time.sleep(0.1)  # a call that began after the crash would get a new tab, and wait
            victim.kill()
            assert "crashed" in session.failure(call).message
            crash_after_recovery(session, site)


@pytest.fixture(scope="module")
def unenclosed(tmp_path_factory):
    """Outside bubblewrap, the network and the GPU have processes of their own."""
    with limited_gateway(tmp_path_factory.mktemp("gateway"), confinement="none") as running:
        yield running


def crash_events(session):
    with suppress(RpcFailure):  # it was in flight
        events = session.call("browser:evaluate", expression="0")["events"]
        return [event["message"] for event in events if event["type"] == "crash"]


def test_the_loss_of_the_network_process_is_mended(unenclosed, site):
    with unenclosed.connect() as session:
        session.call("browser:navigate", url=site.add(""))
        victims = processes(unenclosed, "NetworkService --")
        with bystander_of(unenclosed, site):
            kill(victims)
            assert "cookies are lost" in wait_for(lambda: crash_events(session))[0]
            assert (
                session.call("browser:navigate", url=site.add("<title>ok</title>"))["title"] == "ok"
            )


def test_the_loss_of_the_gpu_process_is_told_and_keeps_the_tabs(unenclosed, site):
    with unenclosed.connect() as session:
        session.call("browser:navigate", url=site.add("<title>kept</title>"))
        for _ in range(2):
            kill(wait_for(lambda: processes(unenclosed, "--type=gpu-process")))
            assert "GPU" in wait_for(lambda: crash_events(session))[0]
            assert session.call("browser:screenshot")["width"] == 1280
            time.sleep(1.5)  # until its successor is watched
        assert session.call("browser:snapshot")["title"] == "kept"


@pytest.mark.parametrize("victim", ["--remote-debugging-pipe", "run-driver"])
@pytest.mark.slow
def test_lost_spares_are_replaced(tmp_path, site, victim):
    with limited_gateway(tmp_path, spare_contexts=2) as gateway:
        kill(processes(gateway, victim))
        wait_for(lambda: gateway.log.count("A Chromium has crashed") == 2)
        with gateway.connect() as session:
            assert (
                session.call("browser:navigate", url=site.add("<title>ok</title>"))["title"] == "ok"
            )


def test_calls_that_need_a_lost_box_say_so(gateway, client, site):
    client.sh("echo '<input type=file>' > index.html")
    kill([gateway.boxed("bash")[0].parent()])
    wait_for(lambda: "box was lost" in client.error("bash:run", command="sleep 9").message)
    client.call("browser:navigate", url=site.add("<input type=file>"))
    for tool, params in [
        ("upload", {"selector": "input", "paths": ["index.html"]}),
        ("export_state", {"path": "state.json"}),
        ("import_state", {"path": "state.json"}),
        ("navigate", {"url": "index.html"}),
        ("navigate", {"url": "localhost:3000"}),
    ]:
        assert "box was lost" in client.error(f"browser:{tool}", **params).message, tool
    client.call(
        "browser:navigate", url=site.add("a", headers={"Content-Disposition": "attachment"})
    )
    assert "box was lost" in client.call("browser:downloads")["downloads"][0]["error"]


def test_a_download_that_fills_the_box_names_the_disk_limit(tmp_path, site):
    url = site.add(bytes(20 * 2**20), headers={"Content-Disposition": "attachment"})
    with limited_gateway(tmp_path, limits={"disk_mb": 8}) as gateway, gateway.connect() as client:
        client.call("browser:navigate", url=url)
        client.call("browser:downloads")
        assert not client.sh("ls -A downloads 2>/dev/null || true")
        client.call("bash:run", command="head -c 9M /dev/zero > full")
        client.call("browser:navigate", url=url)  # now the disk is full before it starts
        errors = [download["error"] for download in client.call("browser:downloads")["downloads"]]
    assert ["box.limits.disk_mb" in error for error in errors] == [True, True], errors


def test_a_download_in_progress_on_the_hosts_disk_is_held_to_the_disk_limit(tmp_path, site):
    # It claims to be longer than it is, and so never ends.
    headers = {"Content-Disposition": "attachment", "Content-Length": 2**27}
    url = site.add(bytes(20 * 2**20), headers=headers)
    with (
        limited_gateway(tmp_path, limits={"disk_mb": 8}, confinement="none") as gateway,
        gateway.connect() as client,
    ):
        client.call("browser:navigate", url=url)
        (download,) = client.call("browser:downloads", timeout=20)["downloads"]
    assert "box.limits.disk_mb" in str(download["error"])
