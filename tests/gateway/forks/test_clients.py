"""Forks and workspaces from Python, JavaScript and the command line."""

import pytest

from gateway.client import Refused, connect, connect_sync
from tests.gateway.client.test_examples import python
from tests.gateway.console.node import Node
from tests.gateway.mcp.hosts import over_http, over_stdio, text_of
from tests.harness import ROOT, TOKEN, towline
from tests.test_docs import blocks


async def files(session):
    return (await session.call("bash:run", command="ls"))["stdout"].split()


async def test_python_forks_from_a_workspace_a_ticket_and_a_guest(gateway):
    async with connect(f"{gateway.url}/?workspace=python&token={TOKEN}") as parent:
        await parent.upload(b"", "a")
        async with parent.fork(label="child") as child:
            await child.upload(b"", "b")
            async with child.fork() as grandchild:
                assert await files(grandchild) == ["a", "b"]
        assert await files(parent) == ["a"]

        ticket = (await parent.call("ticket:create", forks=1))["ticket"]
        async with connect(gateway.url, ticket) as page:
            await page.upload(b"", "page")
            async with page.fork() as child:
                assert await files(child) == ["page"]
            async with connect(gateway.url, TOKEN, session=page.id) as guest, guest.fork() as child:
                assert await files(child) == ["page"]
        with pytest.raises(Refused, match=parent.id):
            await connect(gateway.url, TOKEN, workspace="python")


def test_a_blocking_fork_outlives_its_parent(gateway):
    with connect_sync(gateway.url, TOKEN) as parent:
        parent.upload(b"first", "a")
        saved = parent.checkpoint()
        parent.upload(b"second", "a")
        child = parent.fork()
    with child:
        assert child.download("a") == b"second"
        own = child.checkpoint()
        child.upload(b"third", "a")
        child.restore(own)
        assert own != saved and child.download("a") == b"second"


@pytest.mark.parametrize("implementation", [pytest.param("ws", marks=pytest.mark.slow), "builtin"])
def test_javascript(gateway, tmp_path, implementation):
    Node(gateway, tmp_path, implementation).run("""
        const sh = async (session, command) => (await session.call("bash:run", { command })).stdout;
        const workspace = `js-${process.pid}`;
        const parent = await open({}, `${url}/?workspace=${workspace}`);
        await sh(parent, "n=1");
        const saved = await parent.checkpoint();
        await sh(parent, "n=2");
        const child = await parent.fork();
        await parent.restore(saved);
        assert.equal(await sh(parent, "echo $n"), "1\\n");
        assert.equal(await sh(child, "echo $n"), "2\\n");

        const held = await open({ workspace }).catch((error) => error);
        assert.ok(held.status === 409 && held.message.includes(parent.info.id), held);
        assert.equal((await open({ checkpoint: "é".repeat(200) }).catch((e) => e)).status, 404);
        const guest = await open({ workspace, ifHeld: "join" });
        assert.equal(guest.info.id, parent.info.id);

        const { ticket } = await parent.call("ticket:create", { forks: 1 });
        const page = await open({ token: ticket });
        await sh(page, "n=3");
        const tab = await page.fork();
        assert.equal(await sh(tab, "echo $n"), "3\\n");
        await Promise.all([parent, child, guest, page, tab].map((session) => session.close()));
    """)


def test_commands(gateway, tmp_path):
    def run(*words, status=0):
        done = towline(tmp_path, *words, env={"TOWLINE_URL": gateway.url})
        assert done.returncode == status, done.stderr
        return done.stdout

    (tmp_path / "note").write_text("kept\n")
    run("cp", "note", ":", "--workspace", "cli")
    run("call", "session:checkpoint", "name=from-cli", "--workspace", "cli")
    assert run("call", "bash:run", "command=cat note", "--checkpoint", "from-cli") == "kept\n"
    run("cp", "note", ":", "--checkpoint", "from-cli", status=125)
    for kind, name in ("checkpoint", "from-cli"), ("workspace", "cli"):
        assert name in run(kind, "list").split()
        run(kind, "delete", name)
        run(kind, "delete", name, status=125)


@pytest.mark.slow
async def test_mcp_hosts_share_a_workspace(gateway, tmp_path):
    async with over_stdio(tmp_path, "--url", gateway.url, "--workspace", "mcp") as host:
        await text_of(host, "bash_run", command="echo slack tide > note")
    async with over_http(gateway, "name=next&workspace=mcp&if_held=take_over") as host:
        assert "slack tide" in await text_of(host, "bash_run", command="cat note")


def test_the_manual_s_python(gateway, tmp_path):
    sources = blocks(ROOT / "docs/checkpoints.md", "python")
    assert sources
    for source in sources:
        python(gateway, tmp_path, "-c", source)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("count", "score"), [(["4"], "1 of 4"), pytest.param([], "16 of 64", marks=pytest.mark.slow)]
)
def test_the_example(gateway, tmp_path, count, score):
    assert python(gateway, tmp_path, ROOT / "examples/forks.py", *count) == f"{score} passed\n"
