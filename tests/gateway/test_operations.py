import json
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets import ConnectionClosed, InvalidStatus

from tests.gateway.sample import API_KEY, sample_gateway
from tests.harness import TOKEN, alive, wait_for


def metrics(gateway):
    text = gateway.get("/metrics", {"Authorization": f"Bearer {TOKEN}"})[1]
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_and_capacity(tmp_path):
    with sample_gateway(tmp_path, max_sessions=1) as gateway, gateway.connect() as client:
        client.call("bash_run", command="true")
        client.error("anything at all")
        with pytest.raises(InvalidStatus) as refused:
            gateway.connect()
        response = refused.value.response
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert gateway.get("/metrics")[0] == 401
        expected = {
            ("towline_sessions",): 1,
            ("towline_boxes",): 1,
            ("towline_calls_total", "0", "bash:run"): 1,
            ("towline_calls_total", "-32601", "unknown"): 1,
            ("towline_call_seconds_count", "bash:run"): 1,
            ("towline_rejections_total", "503"): 1,
            ("towline_available", "broken"): 0,
            ("towline_available", "box"): 1,
        }
        assert expected.items() <= metrics(gateway).items()


def test_the_audit_log_has_both_ends_of_every_call(tmp_path):
    with sample_gateway(tmp_path, audit_log="audit.jsonl") as gateway, gateway.connect() as client:
        client.call("echo", value=f"{API_KEY} {'x' * 100_000}")
        client.next_event(client.start("counter:hang"))
    path = tmp_path / "audit.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(x["event"], x["method"], x.get("code")) for x in lines] == [
        ("start", "echo", None),
        ("end", "echo", 0),
        ("start", "counter:hang", None),
        ("end", "counter:hang", -32800),
    ]
    assert lines[0]["token"] == "main" and lines[0]["params"]["value"].startswith("[secret] xxx")
    assert path.stat().st_size < 6000 and path.stat().st_mode & 0o777 == 0o600


def test_sigterm_lets_calls_finish_and_takes_no_more(tmp_path):
    with sample_gateway(tmp_path, drain_timeout=60) as gateway, gateway.connect() as client:
        (tmp_path / "gate-counter-initialize").touch()
        call = client.start("counter:add", amount=1)
        client.call("echo")
        gateway.process.terminate()
        wait_for(lambda: gateway.get("/readyz")[0] == 503)
        assert gateway.get("/healthz")[0] == 200 and client.error("echo").code == -32003
        with pytest.raises(InvalidStatus, match="503"):
            gateway.connect()
        (tmp_path / "gate-counter-initialize").unlink()
        assert client.finish(call) == {"total": 1}
        assert gateway.process.wait(30) == 0


@pytest.mark.parametrize(("drain", "signals"), [(0.2, 1), (600, 2)])
def test_the_deadline_or_a_second_signal_ends_a_drain(tmp_path, drain, signals):
    with sample_gateway(tmp_path, drain_timeout=drain) as gateway, gateway.connect() as client:
        client.next_event(client.start("counter:hang"))
        for _ in range(signals):
            gateway.process.send_signal(signal.SIGTERM)
            wait_for(lambda: "Draining" in gateway.log)
        assert gateway.process.wait(30) == 0


@pytest.mark.parametrize("limit", ["idle_timeout", "max_lifetime"])
def test_an_expired_session_is_closed_by_name(tmp_path, limit):
    with sample_gateway(tmp_path, **{limit: 1}) as gateway, gateway.connect() as client:
        call = client.start("counter:add", amount=1, pause=1.5)
        if limit == "idle_timeout":  # a running call is not idleness
            assert client.finish(call) == {"total": 1}
        with pytest.raises(ConnectionClosed, match=limit):
            client.socket.recv(60)


def test_spares_are_used_once_and_replaced(tmp_path):
    with sample_gateway(tmp_path, box={"spares": 2}) as gateway:
        for _ in range(3):
            wait_for(lambda: metrics(gateway)["towline_spare_boxes",] == 2)
            wait_for(lambda: len(gateway.boxed("bash")) == 2)  # a spare's shell starts after it
            made_before = {p.pid for p in gateway.descendants()}
            with gateway.connect() as client:
                assert client.sh("ls; touch used; sleep 999 &") == ""
                sleeper = wait_for(lambda: gateway.named("sleep"))
                assert sleeper[0].ppid() in made_before
            wait_for(lambda: not alive(sleeper))  # noqa: B023
        wait_for(lambda: metrics(gateway)["towline_spare_boxes",] == 2)
        spares = gateway.named("towline-monitor")
        for supervisor in gateway.boxed("python3"):
            supervisor.kill()
        assert spares and wait_for(lambda: not alive(spares))
        with gateway.connect() as client:
            assert client.sh("echo ok") == "ok\n"


def test_the_log_names_a_failure_and_tells_it_from_a_cancellation(tmp_path):
    with sample_gateway(tmp_path) as gateway:
        with gateway.connect() as client:
            client.error("counter:add", amount="many")
            call = client.start("counter:hang")
            client.next_event(call)
            client.call("call:cancel", id=call)
        wait_for(lambda: "counter:hang was cancelled" in gateway.log)
        assert "counter:add failed with -32602 (InvalidParams)" in gateway.log
