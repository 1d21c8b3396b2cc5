"""Sessions recorded to disk: what is written, who reaches it, and what a failure leaves."""

import json
import resource
import shutil
from pathlib import Path

import pytest

from gateway.history.recordings import owner_directory
from sandbox.owner import MAIN_OWNER, Owner
from tests.gateway.sample import API_KEY, sample_config, session_id
from tests.harness import run_gateway, towline, wait_for

FIXTURE = Path(__file__).with_name("fixtures") / "recording-1.jsonl"


def recording_config(**history):
    tokens = {name: {"token": f"secret-of-{name}"} for name in ("shop", "greedy", "other")}
    return sample_config(tokens=tokens) | {"history": {"record": True} | history}


@pytest.fixture(scope="module")
def config():
    return recording_config(quota_mb=4, max_calls=5)


def folder(gateway, owner=MAIN_OWNER):
    return owner_directory(gateway.directory / "data/towline/recordings", owner)


def listed(client, **params):
    return {each["session"]: each for each in client.call("recording:list", **params)["recordings"]}


def read(client, session, **params):
    lines, offset = [], 0
    while offset is not None:
        page = client.call("recording:read", session=session, offset=offset, **params)
        lines, offset = lines + page["lines"], page["next"]
    return lines


def read_ended(client, session):
    wait_for(lambda: listed(client).get(session, {}).get("ended"))
    return read(client, session)


def record(gateway, query="", **options):
    with gateway.connect(query, **options) as agent:
        agent.call("echo", value="something")
        return session_id(agent)


def test_a_session_is_recorded_whole_with_its_label(gateway, client, tmp_path):
    with gateway.connect("label=run-7") as agent:
        session = session_id(agent)
        agent.bash("cat > /dev/null; echo hi", stdin="hunter2")
        for number in range(20):  # more than its memory keeps
            agent.call("echo", value=number)
        agent.error("nonesuch")
        agent.next_event(agent.start("counter:hang"))
    header, *calls, end = lines = read_ended(client, session)
    assert (header["format"], header["label"], header["token"]) == (1, "run-7", "main")
    assert calls[0]["params"]["stdin"] == "[hidden]" and calls[0]["result"]["stdout"] == "hi\n"
    assert [call["result"] for call in calls[1:21]] == list(range(20))
    assert [call["error"]["code"] for call in calls[21:]] == [-32601, -32800]
    assert (end["calls"], end["missed"]) == (23, 0)
    assert header["started"] <= calls[0]["started"] <= end["ended"]

    path = folder(gateway) / f"{session}.jsonl"
    assert list(map(json.loads, path.read_text().splitlines())) == lines
    assert path.stat().st_mode & 0o777 == 0o600
    assert read(client, session, limit=2) == lines
    assert client.error("recording:read", session=session, offset=3).code == -32602

    def command(*words):
        return towline(tmp_path, "history", *words, "--url", gateway.url).stdout

    assert list(map(json.loads, command(session, "--json").splitlines())) == lines
    assert "run-7" in command()
    command(session, "--delete")
    assert not path.exists()


def test_the_configuration_s_secrets_are_left_out(gateway, client):
    with gateway.connect() as agent:
        agent.call("echo", value=[f"key={API_KEY}"])
        session = session_id(agent)
    call = read_ended(client, session)[1]
    assert call["params"]["value"] == call["result"] == ["key=[secret]"]


def test_a_reset_begins_another_recording(gateway, client):
    with gateway.connect() as agent:
        agent.call("echo", value="first")
        first, second = session_id(agent), agent.call("session:reset")["id"]
        assert [line.get("result") for line in read_ended(client, first)] == [None, "first", None]
        assert read(client, first)[-1]["reset"]
        agent.call("echo", value="second")
        wait_for(lambda: second in listed(client))
        assert "End it first" in client.error("recording:delete", session=second).message
    assert [line.get("result") for line in read_ended(client, second)] == [None, "second", None]
    assert "reset" not in read(client, second)[-1]


def test_a_line_too_large_for_the_reader_is_abridged(gateway, client):
    with gateway.connect(f"max_frame={2**22}", max_size=None) as agent:
        agent.call("bulky", size=1_200_000)
        session = session_id(agent)
        wait_for(lambda: session in listed(client))
        assert len(read(agent, session)[1]["result"]) == 1_200_000
    assert read(client, session)[1]["abridged"]


def test_who_reaches_a_recording(gateway, client):
    with gateway.connect(token="secret-of-shop") as shop:

        def ticket(**params):
            return shop.call("ticket:create", **params)["ticket"]

        anns, anonymous = (
            record(gateway, token=ticket(owner="ann")),
            record(gateway, token=ticket()),
        )
        wait_for(lambda: listed(shop).keys() == {anns, anonymous})
        assert listed(shop, owner="ann").keys() == {anns} and anns in listed(client)
        with gateway.connect(token=ticket(owner="ann")) as ann:
            assert listed(ann).keys() == {anns}
        others = [ticket(owner="Ann"), ticket(), ticket(inherit_owner=True), "secret-of-other"]
        for credential in others:
            with gateway.connect(token=credential) as stranger:
                assert not listed(stranger)
                for method in ("recording:read", "recording:delete"):
                    assert "No recording" in stranger.error(method, session=anns).message
        with gateway.connect(token=ticket(owner="ann", tools=["bash:*"])) as narrow:
            assert narrow.error("recording:list").code == -32005
            for method in ("recording:read", "recording:delete"):
                assert narrow.error(method, session=anns).code == -32005
        assert shop.error("recording:read", session="../*").code == -32602


def test_a_full_quota_is_said_and_costs_nobody_else(gateway, client):
    with gateway.connect(token="secret-of-greedy") as token:
        ticket = token.call("ticket:create", owner="bob")["ticket"]
        with gateway.connect(token=ticket) as bob:
            for _ in range(10):
                bob.call("bulky", size=100_000)
            bob.call("echo")
            bobs = session_id(bob)
        *_, gap, last, end = read_ended(client, bobs)
        assert (gap["missed"], last["call"], end["calls"], end["missed"]) == (6, 11, 5, 6)
        assert "owner's tenth" in gap["reason"]
        for _ in range(6):
            token.call("bulky", size=900_000)
        tokens = session_id(token)
    assert "token's quota" in read_ended(client, tokens)[-2]["reason"]
    wait_for(lambda: client.call("recording:list")["missed"] == 8)
    assert (
        "going unrecorded" in gateway.log
        and "unrecorded_calls_total 8"
        in gateway.get("/metrics", {"Authorization": f"Bearer {gateway.token}"})[1]
    )
    assert (
        sum(f.stat().st_size for f in folder(gateway, Owner("greedy")).parent.rglob("*.jsonl"))
        < 2**22
    )
    assert read_ended(client, record(gateway))[-1]["missed"] == 0


def test_a_disk_that_fails_midway_leaves_whole_lines_and_a_gap(gateway, client):
    with gateway.connect() as agent:
        session = session_id(agent)
        missed = client.call("recording:list")["missed"]
        agent.call("echo", value="before")
        wait_for(lambda: session in listed(client))
        limit = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (200_000, limit[1]))
        try:
            agent.call("bulky", size=300_000)
            wait_for(lambda: client.call("recording:list")["missed"] > missed)
        finally:
            resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, limit)
        agent.call("echo", value="after")
    _, before, gap, after, end = read_ended(client, session)
    assert (before["result"], gap["missed"], after["result"]) == ("before", 1, "after")
    assert "could not be written" in gap["reason"] and end["missed"] == 1


#: A plugin that makes the disk stall, or look full, while a file of that name exists.
POOR_DISK = """
import os, shutil, time
from gateway.history import recorder

recorder._MAX_BACKLOG_BYTES, recorder._SMALL_BACKLOG_BYTES = 1_000_000, 100_000
append, disk_usage = recorder._append, shutil.disk_usage

def append_late(path, data):
    while os.path.exists({directory!r} + "/stalled"):
        time.sleep(0.01)
    append(path, data)

def usage(path):
    found = disk_usage(path)
    is_full = os.path.exists({directory!r} + "/full") and str(path).endswith("recordings")
    return found._replace(free=2**20) if is_full else found

recorder._append, shutil.disk_usage = append_late, usage
"""


def test_a_stalled_or_full_disk_holds_up_no_call_and_each_loss_is_said(tmp_path):
    (tmp_path / "poor_disk.py").write_text(POOR_DISK.format(directory=str(tmp_path)))
    config = recording_config()
    config["plugins"] = [*config["plugins"], "poor_disk"]
    with run_gateway(tmp_path, config, ready=False) as gateway, gateway.connect() as client:
        (tmp_path / "stalled").touch()
        with gateway.connect() as busy:
            for _ in range(20):
                busy.call("bulky", size=200_000)
            busy_session = session_id(busy)
        quiet_session = record(gateway)
        (tmp_path / "stalled").unlink()
        *lines, end = read_ended(client, busy_session)
        gaps = [line["missed"] for line in lines if "too slow" in line.get("reason", "")]
        assert 0 < sum(gaps) == end["missed"] == 20 - end["calls"]
        assert read_ended(client, quiet_session)[-1]["missed"] == 0

        (tmp_path / "full").touch()
        with gateway.connect() as agent:
            agent.call("echo")
            wait_for(lambda: client.call("recording:list")["missed"] > end["missed"])
            (tmp_path / "full").unlink()
            agent.call("echo")
            session = session_id(agent)
        _, gap, call, _ = read_ended(client, session)
        assert "nearly full" in gap["reason"] and (gap["missed"], call["call"]) == (1, 2)


def test_replicas_share_a_folder_and_a_killed_one_leaves_no_end(gateway, client, tmp_path):
    config = recording_config(keep_secret_input=True)
    config["storage"] = {"path": str(gateway.directory / "data/towline")}
    with run_gateway(tmp_path, config, ready=False) as replica, replica.connect() as agent:
        session = session_id(agent)
        agent.call("echo")
        wait_for(lambda: session in listed(client))
        client.call("recording:delete", session=session)  # this one can't know that it is live
        agent.bash("cat", stdin="kept")
        wait_for(lambda: session in listed(client))
        replica.process.kill()
    with (folder(gateway) / f"{session}.jsonl").open("a") as file:
        file.write('{"type":"end","ended":1')  # as a kill during a write leaves it
    assert listed(client)[session]["ended"] is None
    _, gap, call = read(client, session)
    assert gap == {"type": "gap", "missed": 1, "reason": "they were deleted"}
    assert call["params"]["stdin"] == "kept"


def test_stopping_writes_what_is_left(tmp_path):
    with run_gateway(tmp_path, recording_config(), ready=False) as gateway:
        agent = gateway.connect()
        agent.call("echo")
    with agent:
        [path] = folder(gateway).iterdir()
        assert json.loads(path.read_text().splitlines()[-1])["calls"] == 1


def test_format_1_opens_and_a_later_one_is_refused(gateway, client):
    lines = list(map(json.loads, FIXTURE.read_text().splitlines()))
    session = lines[0]["session"]
    folder(gateway).mkdir(parents=True, exist_ok=True)
    path = Path(shutil.copy(FIXTURE, folder(gateway) / f"{session}.jsonl"))
    assert read(client, session) == lines
    assert listed(client)[session]["calls"] == lines[-1]["calls"] > 0
    path.write_text(FIXTURE.read_text().replace('"format":1', '"format":2'))
    assert "format 2" in client.error("recording:read", session=session).message
