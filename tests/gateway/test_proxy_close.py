"""A proxy's close frame interrupts a lingering session, and the gateway's own ends it."""

import asyncio

import pytest

from gateway.client import ConnectionLost, connect
from tests.gateway.console.node import Node, finish
from tests.gateway.relay import Relay
from tests.gateway.sample import journal, sample_config, sample_gateway
from tests.harness import wait_for

CODES = [1001, 1011, 1012, 1013, 1014]
ENDINGS = [({}, "is stopping"), ({"max_lifetime": 2}, "max_lifetime")]


@pytest.fixture(scope="module")
def config():
    return sample_config()


@pytest.mark.anyio
async def test_the_python_client_resumes(gateway):
    with Relay(gateway.port) as relay:
        async with connect(relay.url, gateway.token, linger=300) as session:
            id = (await session.call("session:info"))["id"]
            await session.call("counter:add", amount=0)
            for total, code in enumerate(CODES, 1):
                relay.send_close_frames(code)
                assert await session.call("counter:add", amount=1) == {"total": total}
            assert relay.connections == 1 + len(CODES)
            relay.send_close_frames(1001)  # leaving now must still end the session
        wait_for(lambda: "counter cleaned" in journal(gateway, id))


@pytest.mark.parametrize("implementation", ["ws", "builtin"])
def test_the_javascript_client_resumes(gateway, tmp_path, implementation):
    script = f"""
        let onOpen;
        const session = await open({{ linger: 60, onState: (s) => s === "open" && onOpen?.() }});
        for (let total = 1; total <= {len(CODES) + 1}; total++) {{
            assert.deepEqual(await session.call("counter:add", {{ amount: 1 }}), {{ total }});
            if (total > {len(CODES)}) break;
            console.log("ready");
            await new Promise((resolve) => (onOpen = resolve));
        }}
        await session.close();
    """
    with Relay(gateway.port) as relay:
        process = Node(gateway, tmp_path, implementation).start(script, relay.url)
        for code in CODES:
            assert process.stdout.readline() == "ready\n", finish(process)
            relay.send_close_frames(code)
        finish(process)


@pytest.mark.anyio
@pytest.mark.parametrize(("server", "reason"), ENDINGS)
async def test_the_gateway_ends_the_python_client(tmp_path, server, reason):
    with sample_gateway(tmp_path, drain_timeout=0, **server) as gateway:
        async with connect(gateway.url, gateway.token, linger=300) as session, asyncio.timeout(30):
            with pytest.raises(ConnectionLost, match=reason):
                async for _ in session.stream("counter:hang"):
                    if not server:
                        gateway.process.terminate()


@pytest.mark.parametrize(("server", "reason"), ENDINGS)
def test_the_gateway_ends_the_javascript_client(tmp_path, server, reason):
    with sample_gateway(tmp_path, **server) as gateway:
        process = Node(gateway, tmp_path).start(f"""
            const session = await open({{ linger: 300 }});
            console.log("ready");
            assert.match((await session.closed).message, /{reason}/);
        """)
        process.stdout.readline()
        if not server:
            gateway.process.terminate()
        finish(process, 30)
