import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.boxes.linux.cgroup_mounts import OwnCgroup
from sandbox.workers.budget import Budget
from tests.harness import alive, run_gateway, wait_for

MIB = 2**20


def workers(gateway):
    return gateway.find(lambda process: "towline-workers" in process.parent().cmdline())


def worker_of(client):
    return psutil.Process(client.call("job", name="pid")["result"])


def test_a_worker_serves_one_session(gateway):
    for mark in "first", "second":
        with gateway.connect() as client, gateway.connect() as neighbour:
            assert client.call("job", name="remember", argument=mark)["result"] == [mark]
            assert neighbour.call("job", name="remember", argument="n")["result"] == ["n"]


def test_a_long_queue_keeps_no_other_session_waiting(gateway, client):
    for _ in range(50):
        client.start("job", name="sleep", argument=50)
    wait_for(lambda: workers(gateway))
    with gateway.connect() as neighbour:
        assert neighbour.finish(neighbour.start("job", name="pid"), timeout=30)["result"]


def test_workers_are_few_and_go_when_idle(gateway):
    for _ in range((most := Budget.of_this_host().small_workers) + 3):
        with gateway.connect() as client:
            worker_of(client)
        assert len(workers(gateway)) <= most
    wait_for(lambda: not workers(gateway), 30)


def test_one_that_hangs_is_killed(client):
    worker = worker_of(client)
    failure = client.error("job", name="sleep", argument=600, timeout=0.2)
    assert (failure.code, failure.message) == (-32002, "The job took longer than 0.2 s.")
    wait_for(lambda: not alive([worker]), 4)


def test_a_drop_at_any_moment_leaves_no_worker(config, tmp_path):
    with run_gateway(tmp_path, config) as gateway:
        for delay in 0.001, 0.02, 0.5, 0, 0.001, 0.002, 0.005:
            with gateway.connect() as client:
                client.start("job", name="sleep", argument=600)
                time.sleep(delay)
        with gateway.connect() as client:
            last = worker_of(client)
        wait_for(lambda: set(workers(gateway)) <= {last}, 10)


@pytest.mark.parametrize("victim", ["gateway", "fork server"])
def test_workers_die_with(victim, config, tmp_path):
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        worker = worker_of(client)
        fork_server = worker.parent()
        client.start("job", name="sleep", argument=600)
        (gateway.process if victim == "gateway" else fork_server).kill()
        wait_for(lambda: not alive([worker, fork_server]), 10)
        if victim == "fork server":
            with gateway.connect() as neighbour:
                assert worker_of(neighbour)


def test_a_job_gets_the_memory_that_it_needs_up_to_the_limit(client):
    budget = Budget.of_this_host()
    size = budget.large_bytes - 16 * MIB
    assert client.call("job", name="take", argument=size) == {"result": size}
    failure = client.error("job", name="take", argument=budget.large_bytes + 16 * MIB)
    assert failure.code == -32004 and f"{budget.large_bytes >> 20} MiB" in failure.message


@pytest.mark.parametrize(
    ("name", "argument", "words"),
    [
        ("crash", None, "died"),
        ("missing", None, "KeyError"),
        ("forge", "pickle", "malformed"),
        ("forge", "status", "malformed"),
        ("forge", "deep", "malformed"),
        ("forge", "huge", "too long"),
    ],
)
def test_a_worker_that_goes_wrong_fails_one_call(client, name, argument, words):
    failure = client.error("job", name=name, argument=argument)
    assert failure.code == -32001 and words in failure.message
    assert worker_of(client)


@given(st.integers(576 * MIB, 2**41), st.integers(1, 256))
def test_all_workers_together_keep_to_a_quarter_of_memory(memory, cores):
    budget = Budget.of(memory, cores)
    small = budget.small_workers * budget.small_bytes
    assert small + budget.large_workers * budget.large_bytes <= memory / 4
    assert budget.small_workers >= 2 and budget.large_workers >= 1
    assert budget.large_bytes >= budget.small_bytes


@pytest.mark.parametrize(("version", "name"), [(1, "memory.limit_in_bytes"), (2, "memory.max")])
def test_a_cgroup_above_the_gateway_sets_the_budget(version, name, tmp_path, monkeypatch):
    (own := tmp_path / "gateway").mkdir()
    (own / name).write_text("max\n" if version == 2 else f"{2**63 - 4096}\n")
    (tmp_path / name).write_text(f"{2048 * MIB}\n")
    cgroup = OwnCgroup(own, version, frozenset({"memory"}))
    monkeypatch.setattr("sandbox.workers.budget.own_cgroups", lambda *_: [cgroup])
    assert Budget.of_this_host() == Budget(2, 64 * MIB, 1, 384 * MIB)
