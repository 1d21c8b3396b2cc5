import signal
import time
from collections import Counter

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets import ConnectionClosed

from tests.gateway.sample import gate, journal, sample_config, sample_gateway, session_id
from tests.harness import alive, run_gateway, wait_for

DAEMONS = "sleep 999 & nohup sleep 999 >/dev/null 2>&1 & setsid sleep 999 & (setsid sleep 999 &)"


@pytest.fixture(scope="module")
def config():
    return sample_config(pause=0.01, cleanup_timeout=3)


def start_daemons(gateway, client):
    client.sh(DAEMONS)
    wait_for(lambda: len(gateway.named("sleep")) == 4)
    return gateway.descendants()


@pytest.mark.parametrize("provider", ["bubblewrap", "none"])
@pytest.mark.parametrize("ending", ["drop", "close", "reset", "SIGKILL", "SIGTERM", "SIGINT"])
def test_nothing_outlives_a_session(tmp_path, provider, ending):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    spares = int(ending.startswith("SIG"))  # they must go with the gateway, but not with a session
    config = {"box": {"provider": provider, "spares": spares}, "resources": {"bash": {}}}
    with run_gateway(tmp_path, config, env={"TMPDIR": str(scratch)}) as gateway:
        client = gateway.connect()
        client.sh("mkdir locked; touch locked/file; chmod 0 locked")
        processes = start_daemons(gateway, client)
        assert any(scratch.iterdir()) == (provider == "none")
        if ending.startswith("SIG"):
            gateway.process.send_signal(getattr(signal, ending))
            assert gateway.process.wait(60) == (-9 if ending == "SIGKILL" else 0)
        elif ending == "reset":
            client.call("session:reset")
        else:
            client.drop() if ending == "drop" else client.socket.close()
        wait_for(lambda: not alive(processes) and not any(scratch.iterdir()), timeout=20)
        client.drop()


def test_leftovers_go_at_the_next_start_but_a_live_workspace_stays(tmp_path):
    config = {"box": {"provider": "none"}, "resources": {"bash": {}}}
    env = {"TMPDIR": str(tmp_path)}
    with run_gateway(tmp_path / "a", config, env=env) as first, first.connect() as client:
        client.sh("touch mine")
        leftover = tmp_path / "towline-box-dead"
        (leftover / "workspace").mkdir(parents=True)
        with run_gateway(tmp_path / "b", config, env=env):
            assert not leftover.exists()
        assert client.sh("ls") == "mine\n"


@pytest.mark.expect_traceback("cleanup raised CancelledError")
def test_calls_are_cancelled_and_then_the_newest_resource_goes_first(gateway, client):
    id = session_id(client)
    client.call("second:touch")
    client.call("counter:add", amount=13)  # whose cleanup raises
    client.next_event(client.start("counter:hang"))
    client.drop()
    wait_for(lambda: "second cleaned" in journal(gateway, id))
    assert journal(gateway, id)[4:] == [
        "counter cancelled",
        "counter cleaning",
        "counter cleaned",
        "second cleaning",
        "second cleaned",
    ]


def test_a_drop_during_initialize_still_cleans_up_once(gateway, client):
    id = session_id(client)
    client.call("second:touch")
    with gate(gateway.directory, "counter-initialize"):
        client.start("counter:add", amount=1)
        wait_for(lambda: "counter initializing" in journal(gateway, id))
        client.drop()
        wait_for(lambda: "second cleaned" in journal(gateway, id))  # it holds up no other
    wait_for(lambda: "counter cleaned" in journal(gateway, id))
    assert set(Counter(journal(gateway, id)).values()) == {1}


def test_a_drop_during_a_cleanup_neither_cuts_nor_repeats_it(gateway, client):
    id = session_id(client)
    client.call("second:touch")
    client.call("counter:add", amount=1)
    with gate(gateway.directory, "counter-cleanup"):
        client.start("session:close", resource="counter")
        wait_for(lambda: "counter cleaning" in journal(gateway, id))
        client.drop()
        time.sleep(0.1)
    wait_for(lambda: {"counter cleaned", "second cleaned"} <= set(journal(gateway, id)))
    assert set(Counter(journal(gateway, id)).values()) == {1}


def test_a_cleanup_that_hangs_is_cut_off(gateway, client):
    id = session_id(client)
    client.call("second:touch")
    client.call("counter:add", amount=1)
    logged = len(gateway.log)
    with gate(gateway.directory, "counter-cleanup"):
        client.drop()
        wait_for(lambda: "second cleaned" in journal(gateway, id))
    assert "counter cleaned" not in journal(gateway, id)
    wait_for(lambda: "server.cleanup_timeout" in gateway.log[logged:])


def test_a_reset_parts_earlier_calls_from_later_ones(client):
    old = session_id(client)
    client.sh("touch old")
    earlier = client.start("counter:hang")
    reset = client.start("session:reset")
    assert client.sh("ls") == ""
    assert client.failure(earlier).code == -32800
    assert client.finish(reset)["id"] != old


def test_a_lost_box_is_named_and_a_reset_replaces_it(tmp_path):
    with sample_gateway(tmp_path, box={"spares": 0}) as gateway, gateway.connect() as client:
        call = client.start("bash:run", command="echo up; sleep 999")
        client.next_event(call)
        gateway.boxed("python3")[0].kill()
        assert "session:reset" in client.failure(call).message
        assert "session:reset" in client.error("bash:run", command="true").message
        client.call("session:reset")
        assert client.sh("echo ok") == "ok\n"


def test_sessions_are_cleaned_up_before_backends_shut_down(tmp_path):
    with sample_gateway(tmp_path, pause=0.05) as gateway, gateway.connect() as client:
        id = session_id(client)
        client.call("counter:add", amount=1)
        gateway.process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionClosed) as closed:
            client.socket.recv(60)
        assert closed.value.rcvd.code == 1001 and gateway.process.wait(60) == 0
    assert journal(gateway)[-2:] == [f"counter cleaned {id}", "counter shutdown"]


STEPS = [
    ("counter:add", {"amount": 1}),
    ("second:touch", {}),
    ("counter:hang", {}),
    ("count", {"to": 10**9}),
    ("bash:run", {"command": "setsid sleep 999 & yes"}),
    ("bash:run", {"command": "echo hi", "shell": "other"}),
    ("session:close", {"resource": "counter"}),
    ("session:close", {"resource": "bash"}),
    ("session:reset", {}),
    ("call:cancel", {"id": 1}),
]


def test_a_drop_at_any_point_leaves_nothing(tmp_path):
    with (
        sample_gateway(tmp_path, pause=0.01, box={"spares": 0}) as gateway,
        gateway.connect() as observer,
    ):
        process = psutil.Process(gateway.process.pid)

        def holdings():
            return observer.call("tasks"), process.num_fds(), len(gateway.descendants())

        with gateway.connect() as first:
            first.sh("true")
        wait_for(lambda: observer.call("session:list")["total"] == 1 and not gateway.descendants())
        before = holdings()

        @settings(max_examples=60)
        @given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 15)), max_size=7))
        def drop_after(steps):
            client = gateway.connect(close_timeout=0)
            for (method, params), milliseconds in steps:
                client.start(method, **params)
                time.sleep(milliseconds / 1000)
            client.drop()

        drop_after()
        wait_for(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
        notes = Counter(tuple(line.split()) for line in journal(gateway))
        opened = {(name, id): n for (name, event, id), n in notes.items() if event == "initialized"}
        cleaned = {(name, id): n for (name, event, id), n in notes.items() if event == "cleaned"}
        assert opened and opened == cleaned
        assert gateway.log.count("Traceback") == 1  # of the backend that is meant to be broken


def test_a_client_that_stops_reading_costs_no_memory(tmp_path):
    with sample_gateway(tmp_path) as gateway, gateway.connect() as neighbour:
        process = psutil.Process(gateway.process.pid)
        neighbour.sh("true")
        with gateway.connect(max_queue=1, close_timeout=0) as stalled:
            stalled.sh("true")
            before = process.memory_info().rss
            call = stalled.start("bash:run", command="yes", timeout=4)
            stalled.start("count", to=10**9, padding=10_000)
            for _ in range(50):
                assert neighbour.sh("echo ok") == "ok\n"
                time.sleep(0.1)
            assert process.memory_info().rss - before < 30e6
            # The timeout doesn't wait for the client either.
            wait_for(lambda: not gateway.named("yes"))
            assert stalled.finish(call)["timed_out"]
