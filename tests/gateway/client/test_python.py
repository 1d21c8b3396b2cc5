import asyncio
import os
import platform
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest
from websockets.asyncio.server import serve

from gateway import client as towline
from gateway.client import connect, connect_sync
from gateway.client.calls import PAUSE_BYTES
from gateway.client.connector import Connector
from schemas import errors as server_errors
from tests.gateway.relay import Relay
from tests.gateway.sample import journal, sample_gateway
from tests.harness import ROOT, wait_for


@pytest.mark.expect_traceback("ValueError: failed with")
async def test_errors_are_typed(url):
    async with connect(url) as session:
        for method, params, kind in [
            ("nope", {}, towline.UnknownTool),
            ("echo", {"x": 1}, towline.InvalidParams),
            ("bash:run", {"command": "true", "timeout": float("inf")}, towline.InvalidParams),
            ("broken:use", {}, towline.Unavailable),
            ("leak", {"how": "bug"}, towline.InternalError),
            ("echo", {"value": "x" * 17_000_000}, towline.OverLimit),
            ("echo", {"value": object()}, TypeError),
        ]:
            with pytest.raises(kind):
                await session.call(method, **params)
        assert await session.call("echo", value=1) == 1
    with pytest.raises(towline.ConnectionLost):
        await session.call("echo")


def test_its_errors_have_the_codes_and_the_tree_of_the_servers():
    def tree(module):
        kinds = [kind for kind in vars(module).values() if isinstance(kind, type)]
        return {
            kind.__name__: (kind.__base__.__name__, vars(kind).get("code"))
            for kind in kinds
            if issubclass(kind, module.RpcError)
        }

    assert tree(towline.errors) == tree(server_errors)
    for name, (_, code) in tree(server_errors).items():
        assert type(towline.errors.error_from(code, "")).__name__ == name


async def test_a_refusal_has_its_status_and_never_the_token(gateway):
    with pytest.raises(towline.Refused) as refused:
        async with connect(f"{gateway.url}/?token=wrong-one"):
            pass
    assert refused.value.status == 401 and "wrong-one" not in str(refused.value)


@pytest.mark.parametrize("address", ["localhost:1/?token=secret", "ws://[?token=secret", "ws://"])
async def test_a_malformed_url_is_told_its_form(address):
    with pytest.raises(towline.ConnectionFailed, match="must look like") as failed:
        async with connect(address):
            pass
    assert "secret" not in str(failed.value)


@pytest.mark.parametrize("mark", "?#")
def test_a_token_in_the_url_keeps_its_plus(mark):
    assert Connector(f"http://localhost/{mark}token=a+b%2F", None, None).token == "a+b/"


async def test_a_missing_token_is_told_where_it_goes(gateway, monkeypatch):
    monkeypatch.delenv("TOWLINE_TOKEN", raising=False)
    with pytest.raises(towline.Refused, match="TOWLINE_TOKEN"):
        async with connect(gateway.url):
            pass


async def test_a_session_that_was_cut_off_in_mid_frame_closes_quietly(url):
    async with connect(url) as session:
        with pytest.raises(towline.ConnectionLost, match="exceeds limit"):
            await session.call("echo", value="x" * 70_000_000)


@pytest.mark.parametrize("way", ["break", "with", "timeout", "cancel"])
async def test_leaving_a_call_cancels_it(gateway, url, way):
    async with connect(url) as session:
        id = (await session.call("session:info"))["id"]
        await session.call("session:open", resource="counter")
        if way == "break":
            async for _ in session.stream("counter:hang"):
                break
        elif way == "with":
            async with session.stream("counter:hang") as call:
                assert await call.next_event() == towline.Event("progress", "hanging")
        elif way == "timeout":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.call("counter:hang"), 0.5)
        else:
            await (call := session.stream("counter:hang")).next_event()
            call.cancel()
            with pytest.raises(towline.Cancelled):
                await call.result()
        await asyncio.to_thread(wait_for, lambda: "counter cancelled" in journal(gateway, id))


async def test_a_slow_reader_slows_the_producer_and_may_call_meanwhile(gateway, url):
    async with connect(url) as session, session.stream("count", to=777, padding=100_000) as call:
        while call.backlog_bytes <= PAUSE_BYTES:
            await asyncio.sleep(0.02)
        async with connect(url) as other:  # a longer stream, started later, ends first
            await other.call("count", to=1000, padding=100_000)
        assert "counted 1000" in journal(gateway) and "counted 777" not in journal(gateway)
        assert await session.call("echo", value="meanwhile") == "meanwhile"
        assert [event.data[0] async for event in call] == list(range(777))
        assert await call.result() == 777


@pytest.mark.parametrize("size", [0, 1, 2**20, 6_000_001])
def test_transfers_are_exact(url, tmp_path, size):
    (tmp_path / "out").write_bytes(content := os.urandom(size))
    with connect_sync(url) as session:
        assert session.upload(tmp_path / "out", "a/file")["size"] == size
        session.download("a/file", tmp_path / "back")
        with pytest.raises(towline.ToolError):
            session.download("absent", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content and len(list(tmp_path.iterdir())) == 2


def test_a_download_changes_only_the_content_of_its_target(url, tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    os.mkfifo(pipe := tmp_path / "pipe")
    with connect_sync(url) as session:
        session.call("file:write", path="new", content="new")
        session.download("new", link)
        for target in (pipe, tmp_path):
            with pytest.raises(OSError, match="not a regular file"):
                session.download("new", target)
        with pytest.raises(FileNotFoundError, match="no folder"):
            session.download("new", tmp_path / "absent/new")
    assert (private.read_text(), private.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink() and pipe.is_fifo()


def test_the_sync_client_streams_cancels_and_serves_threads(gateway, url):
    with connect_sync(url) as session, ThreadPoolExecutor(8) as threads:
        id = session.call("session:info")["id"]
        for _ in session.stream("counter:hang"):
            break
        wait_for(lambda: "counter cancelled" in journal(gateway, id))
        assert list(threads.map(lambda n: session.call("echo", value=n), range(200))) == [
            *range(200)
        ]
    wait_for(lambda: "counter cleaned" in journal(gateway, id))


def test_the_sync_client_gives_every_event_in_order_and_none_after_cancelling(url):
    with connect_sync(url) as session:
        assert [event.data[0] for event in session.stream("count", to=5000)] == [*range(5000)]
        with session.stream("count", to=5000) as call:
            session.call("echo", value="so that some events pile up")
            call.next_event()
            call.cancel()
            with suppress(towline.Cancelled):
                assert call.next_event() is None


async def test_a_hundred_cuts_lose_and_repeat_nothing(gateway):
    chance = random.Random(3)
    with Relay(gateway.port) as relay:
        async with connect(relay.url, gateway.token, linger=60) as session:

            async def cut():
                while relay.connections <= 100:
                    await asyncio.sleep(chance.random() * 0.03)
                    relay.cut()

            async def append():
                count = 0
                while not cutting.done():
                    await session.call("bash:run", command=f"echo {count} >>appended")
                    count += 1
                return count

            cutting = asyncio.create_task(cut())
            appending = asyncio.create_task(append())
            expected = 0
            async for event in session.stream("count", to=10**9, pause=0.0002):
                assert event.data[0] == expected
                expected += 1
                if appending.done():
                    break
            lines = (await session.call("bash:run", command="cat appended"))["stdout"].split()
    assert lines == [str(n) for n in range(appending.result())] and len(lines) > 3


async def test_it_resumes_while_its_reader_is_behind(gateway):
    with Relay(gateway.port) as relay:
        async with (
            connect(relay.url, gateway.token, linger=60) as session,
            session.stream("count", to=100, padding=100_000) as call,
        ):
            while call.backlog_bytes <= PAUSE_BYTES:
                await asyncio.sleep(0.05)
            relay.cut()
            await asyncio.to_thread(wait_for, lambda: relay.connections == 2, 15)
            assert [event.data[0] async for event in call] == list(range(100))


async def test_leaving_during_a_drop_does_not_leave_the_session_lingering(gateway):
    with Relay(gateway.port) as relay:
        async with connect(relay.url, gateway.token, linger=300) as session:
            id = (await session.call("session:info"))["id"]
            await session.call("counter:add", amount=1)
            relay.cut()
        await asyncio.to_thread(wait_for, lambda: "counter cleaned" in journal(gateway, id))


@pytest.mark.parametrize("linger", [0, 0.3])
async def test_a_drop_that_cannot_be_mended_fails_the_calls(gateway, linger):
    relay = Relay(gateway.port).__enter__()
    async with connect(relay.url, gateway.token, linger=linger) as session:
        await (call := session.stream("counter:hang")).next_event()
        relay.__exit__()
        with pytest.raises(towline.ConnectionLost):
            await call.result()


def test_a_full_gateway_is_waited_for(tmp_path):
    with sample_gateway(tmp_path, max_sessions=1) as gateway, ThreadPoolExecutor() as threads:

        def echo(**options):
            with connect_sync(gateway.url, gateway.token, **options) as session:
                return session.call("echo", value="in")

        with gateway.connect():
            with pytest.raises(towline.Refused, match="max_sessions"):
                echo(wait=0)
            waiting = threads.submit(echo)
            time.sleep(0.3)
        assert waiting.result() == "in"


async def test_a_cancel_scope_around_the_block_ends_the_session(url):
    async with connect(url) as watcher:
        with anyio.CancelScope() as scope:  # it cancels every later await too
            async with connect(url, linger=60) as session:
                scope.cancel()
                await asyncio.Future()
        async with asyncio.timeout(10):
            while session.id in str(await watcher.call("session:list")):
                await asyncio.sleep(0.01)


def test_threads_that_call_while_the_sync_client_closes_are_told_so(url):
    def keep_calling(session, closed, outcomes):
        while not closed.is_set():
            try:
                session.call("echo")
            except BaseException as error:
                outcomes.add(type(error))
                time.sleep(0)

    for _ in range(10):
        session, closed, outcomes = connect_sync(url), threading.Event(), set()
        arguments = (session, closed, outcomes)
        threads = [threading.Thread(None, keep_calling, args=arguments, daemon=True) for _ in "abc"]
        for thread in threads:
            thread.start()
        session.close()
        closed.set()
        for thread in threads:
            thread.join(10)
            assert not thread.is_alive()
        assert outcomes <= {towline.ConnectionLost}


def test_the_id_follows_a_reset(url):
    with connect_sync(url) as session:
        old = session.id
        assert session.call("session:reset")["id"] == session.id != old


@pytest.mark.parametrize("by_ticket", [False, True])
async def test_a_reset_that_keeps_the_network_keeps_the_other_options(url, client, by_ticket):
    token = client.call("ticket:create")["ticket"] if by_ticket else None
    network = {"mode": "allowlist", "allow": ["a.example"]}
    async with connect(url, token, env={"A": "1"}, network=network) as session:
        await session.call("session:network", mode="none")
        await session.call("session:reset", keep_network=not by_ticket)
        assert (await session.call("session:network"))["mode"] == "none"
        assert (await session.exec("echo $A")).stdout == b"1\n"


async def test_a_server_that_accepts_and_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(towline.session, "GREETING_TIMEOUT", 0.1)
    async with serve(lambda socket: socket.wait_closed(), "127.0.0.1", 0) as server:
        with pytest.raises(towline.ConnectionFailed, match="didn't answer"):
            async with asyncio.timeout(5):
                await connect(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")


COUNT_PAGE_FAULTS = """
import asyncio, resource, sys
from gateway.client import connect

async def main():
    async with connect(sys.argv[1]) as session:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(1000):
            await session.call("echo")
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

asyncio.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_small_calls_map_no_fresh_memory(url):
    faults = subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS, url], cwd=ROOT)
    assert int(faults) < 500
