"""Random histories of files, checkpoints, restores, forks and kills."""

import itertools
import os
import random
import subprocess
import threading
from contextlib import ExitStack, suppress

import pytest
from websockets.exceptions import ConnectionClosed

from sandbox.boxes.checkpoints.box_files import MAX_LAYERS
from tests.harness import RpcFailure, run_gateway, wait_for
from tests.sandbox.checkpoints import trees
from tests.sandbox.checkpoints.helpers import (
    BASH,
    checkpoint,
    described,
    fork,
    ordinary_gateway,
    stored_items,
)

slow = [pytest.mark.slow, pytest.mark.timeout(600)]


def copy(source, target):
    subprocess.run(["rm", "-rf", target], check=True)
    subprocess.run(["cp", "-a", source, target], check=True)


def assert_like(description, plain):
    expected = trees.describe(str(plain))
    assert {p: d[0] for p, d in description.items()} == {p: d[0] for p, d in expected.items()}


def play(gateway, directory, seed, steps, renames):
    """Keep sessions and plain copies in step. Mostly a session goes on, so that chains get long."""
    chance, saved = random.Random(seed), []
    (plain := directory / "plain").mkdir()
    with ExitStack() as sessions:
        client = sessions.enter_context(gateway.connect())
        for step in range(steps):
            change = f"{seed}-{step}", renames
            trees.change(str(plain), *change)
            description = described(client, f"change('.', *{change})")
            assert_like(description, plain)
            copy(plain, kept := directory / f"kept-{step}")
            saved.append((checkpoint(client), description, kept))

            move = chance.choice(["stay", "stay", "restore", "fork"])
            if move == "stay":
                continue
            id, description, kept = chance.choice(saved) if chance.random() < 0.1 else saved[-1]
            if move == "fork":
                client = sessions.enter_context(fork(gateway, id))
            else:
                client.call("session:restore", checkpoint=id)
            copy(kept, plain)
            assert described(client) == description

        # No later change of any session has reached an earlier checkpoint.
        for id, description, _ in chance.sample(saved, steps // 8):
            with fork(gateway, id) as forked:
                assert described(forked) == description
    wait_for(lambda: not stored_items(gateway.directory))


@pytest.mark.parametrize(
    ("provider", "seed", "steps"),
    [
        ("bubblewrap", 1, MAX_LAYERS + 6),
        ("none", 2, 8),
        *(pytest.param("bubblewrap", seed, 150, marks=slow) for seed in (3, 4)),
        pytest.param("none", 5, 60, marks=slow),
    ],
)
def test_checkpoints_agree_with_plain_copies(tmp_path, provider, seed, steps):
    renames = provider == "none" or os.geteuid() == 0
    with run_gateway(tmp_path / "gateway", BASH | {"box": {"provider": provider}}) as gateway:
        play(gateway, tmp_path, seed, steps, renames)


@pytest.mark.parametrize("steps", [8, pytest.param(80, marks=slow)])
def test_they_agree_when_the_gateway_is_an_ordinary_user(tmp_path, steps):
    with ordinary_gateway() as gateway:
        play(gateway, tmp_path, 6, steps, renames=False)


FILL = "for n in $(seq 40); do echo {0} > f$n; done; head -c 2M /dev/urandom > big; echo {0} >> log"
SUM = "cat * | md5sum"


@pytest.mark.parametrize(
    ("provider", "kills"),
    [("bubblewrap", 1), *(pytest.param(name, 15, marks=slow) for name in ("bubblewrap", "none"))],
)
def test_a_kill_at_any_moment_loses_nothing_acknowledged(tmp_path, provider, kills):
    chance, numbers = random.Random(kills), itertools.count()
    #: What each name would hold, the names that were acknowledged, and the lines in the workspace.
    sums, acknowledged, lines = {}, set(), []
    where = "workspace=w" if provider == "bubblewrap" else ""

    def check(client):
        listed = {each["name"] for each in client.call("checkpoint:list")["checkpoints"]}
        assert acknowledged <= listed <= sums.keys()
        if where:
            assert set(lines) <= set(client.sh("touch log; cat log").split())
        for name in listed:
            with fork(gateway, name) as forked:
                assert forked.sh(SUM) == sums[name]
        return listed

    for _ in range(kills):
        with (
            run_gateway(tmp_path, BASH | {"box": {"provider": provider}}) as gateway,
            gateway.connect(where) as client,
        ):
            for name in sorted(check(client))[2:]:
                client.call("checkpoint:delete", checkpoint=name)
                acknowledged.discard(name)
            killer = threading.Timer(chance.uniform(0, 0.2), gateway.process.kill)
            with suppress(ConnectionClosed, RpcFailure):
                for turn in itertools.count():
                    name = str(next(numbers))
                    sums[name] = client.sh(f"{FILL.format(name)}; {SUM}")
                    lines.append(name)
                    checkpoint(client)
                    checkpoint(client, name=name)
                    acknowledged.add(name)
                    if turn == 0:
                        killer.start()
            assert gateway.process.wait(10) == -9

    with run_gateway(tmp_path, BASH | {"box": {"provider": provider}}) as gateway:
        with gateway.connect(where) as client:
            for name in check(client):
                client.call("checkpoint:delete", checkpoint=name)
        if where:
            with gateway.connect() as client:
                client.call("workspace:delete", name="w")
        wait_for(lambda: not stored_items(tmp_path))  # so nothing half made is left
