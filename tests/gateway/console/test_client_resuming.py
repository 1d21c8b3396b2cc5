"""The JavaScript client on a bad network."""

import random
import time

import pytest

from tests.gateway.console.node import Node, finish
from tests.gateway.relay import Relay
from tests.harness import run_gateway, wait_for

CUTS = 100


@pytest.fixture(scope="module")
def config():
    return {"server": {"replay_buffer_bytes": 65_536}, "resources": {"bash": {}}}


@pytest.fixture(params=["ws", "builtin"])
def node(request, gateway, tmp_path):
    return Node(gateway, tmp_path, request.param)


@pytest.fixture
def relay(gateway):
    with Relay(gateway.port) as running:
        yield running


def labels(client):
    return [session["label"] for session in client.call("session:list")["sessions"]]


@pytest.mark.slow
def test_a_hundred_cuts_lose_and_repeat_nothing(node, relay):
    script = """
        let drops = 0, cutting = true;
        const onState = (state) => (drops += state === "resuming");
        const session = await open({ linger: 60, onState });
        const bash = (command) => session.call("bash:run", { command });
        const upTo = (last) => Array.from({ length: last }, (_, n) => `${n + 1}\\n`).join("");
        const command = "n=0; until [ -e stop ]; do echo $((++n)); sleep .002; done; echo $n>last";
        let counted = "";
        const counting = (async () => {
            const stream = session.stream("bash:run", { command, shell: "count", timeout: 600 });
            for await (const { data } of stream) counted += data;
        })();
        await until(() => counted);
        process.stdin.on("end", () => (cutting = false)).resume();
        console.log("ready");

        let appended = 0;
        while (cutting) await Promise.all([1, 2, 3].map(() => bash(`echo ${++appended} >> log`)));
        await bash("touch stop");
        await counting;

        assert.equal(counted, upTo(Number((await bash("cat last")).stdout)));
        assert.equal((await bash(`seq ${appended} | cmp - log`)).exit_code, 0);
        await session.close();
        console.log(drops, appended);
    """
    process = node.start(script, relay.url)
    assert process.stdout.readline() == "ready\n", finish(process)
    chance = random.Random(7)
    for _ in range(CUTS):
        time.sleep(chance.uniform(0, 0.03))
        seen = relay.connections
        relay.cut()
        wait_for(lambda seen=seen: relay.connections > seen or process.poll() is not None)
    drops, appended = map(int, finish(process).split())
    assert relay.connections > CUTS
    assert drops > 1  # some cuts fall in a handshake, and so are part of one drop
    assert appended > 3


def test_without_linger_a_drop_ends_the_session(node, relay):
    process = node.start(
        """
        const session = await open();
        const onEvent = () => console.log("ready");
        await assert.rejects(session.call("bash:run", { command: "echo; sleep 600" }, { onEvent }),
            towline.ConnectionLost);
        assert.equal((await session.closed).dropped, true);
        """,
        relay.url,
    )
    process.stdout.readline()
    relay.cut()
    finish(process)
    assert relay.connections == 1


def test_closing_while_away_does_not_leave_the_session_lingering(node, relay, client):
    process = node.start(
        """
        const onState = (state) => state === "resuming" && session.close();
        const session = await open({ linger: 300, label: "leaving", onState });
        console.log("ready");
        assert.equal(await session.closed, null);
        """,
        relay.url,
    )
    process.stdout.readline()
    assert "leaving" in labels(client)
    relay.cut()
    finish(process)
    wait_for(lambda: "leaving" not in labels(client))


def test_a_network_that_goes_silent_is_noticed(gateway, tmp_path):
    Node(gateway, tmp_path).run("""
        const net = await import("node:net");
        const ends = [];
        const relay = net.createServer((near) => {
            const far = net.connect(new URL(url).port, "127.0.0.1");
            for (const end of [near, far]) ends.push(end.on("error", () => {}));
            near.pipe(far).pipe(near);
        });
        await new Promise((resolve) => relay.listen(0, "127.0.0.1", resolve));
        const at = `ws://127.0.0.1:${relay.address().port}`;
        let session; // on a busy machine, so short a timeout may also fail the first handshake
        while (!session) session = await open({ linger: 60, timeout: 0.5 }, at).catch(() => {});
        const before = ends.length;
        for (const end of ends) end.unpipe();
        assert.equal((await session.call("bash:run", { command: "echo back" })).stdout, "back\\n");
        assert.ok(ends.length > before);
        await session.close();
        for (const end of ends) end.destroy();
        relay.close();
    """)


def test_it_gives_up_when_the_gateway_has_gone(tmp_path):
    with run_gateway(tmp_path / "gateway", {"resources": {}}) as gateway:
        process = Node(gateway, tmp_path).start("""
            const session = await open({ linger: 0.5 });
            console.log("ready");
            assert.match((await session.closed).message, /can't be resumed/);
        """)
        process.stdout.readline()
        gateway.process.kill()
        finish(process)
