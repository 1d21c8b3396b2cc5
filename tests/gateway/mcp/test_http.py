"""Sessions at /mcp: who gets one, what it shares with sockets, and how it ends."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from mcp import types

from tests.gateway.mcp.hosts import INITIALIZE, PlainHost, over_http, text_of
from tests.harness import alive, run_gateway, wait_for
from tests.sandbox.mcp.servers import notes, wait_for_tools


def sessions(client, label):
    return [s for s in client.call("session:list")["sessions"] if s["label"] == label]


def test_a_session_is_listed_watched_audited_and_deleted(gateway, client):
    with PlainHost(gateway, "label=seen") as host:
        host.initialize()
        [listed] = sessions(client, "seen")
        with gateway.connect(f"session={listed['id']}") as viewer:
            watch = viewer.start("session:watch")
            viewer.next_event(watch)
            assert "new session" in host.call("bash_run", command="sleep 987 & echo marked")
            assert viewer.next_event(watch)["data"]["method"] == "bash:run"
        assert "new session" not in host.call("bash_jobs")
        wait_for(lambda: "echo marked" in (gateway.directory / "audit.jsonl").read_text())
        sleeping = wait_for(lambda: gateway.boxed("sleep"))
        assert host.delete(host.url).status_code == 200
        assert not sessions(client, "seen") and host.ask("ping").status_code == 404
        wait_for(lambda: not alive(sleeping))


async def test_hosts_share_a_box_only_by_name_and_token(gateway):
    async def finds_the_mark(query, **options):
        async with over_http(gateway, query, **options) as other:
            return not (await other.call_tool("file_read", {"path": "mark"})).is_error

    async with over_http(gateway) as unnamed, over_http(gateway, "name=ours") as named:
        for host in unnamed, named:
            await host.call_tool("file_write", {"path": "mark", "content": ""})
        assert await finds_the_mark("name=ours")
        assert await finds_the_mark("name=ours", mode="legacy")
        assert not await finds_the_mark("")
        assert not await finds_the_mark("name=theirs")
        assert not await finds_the_mark("name=ours", token="narrow-token")
    with PlainHost(gateway, "name=ours", "narrow-token") as host:
        assert host.delete(host.url).status_code == 200


async def test_a_host_that_is_only_stateless_is_told_to_name_a_session(gateway):
    with pytest.RaisesGroup(pytest.RaisesExc(match="name=NAME"), flatten_subgroups=True):
        async with over_http(gateway, mode="2026-07-28") as host:
            await host.list_tools()


async def test_a_host_can_join_a_sockets_session(gateway, client):
    client.sh("echo shared > note")
    async with over_http(gateway, f"session={client.call('session:info')['id']}") as host:
        assert "shared" in await text_of(host, "file_read", path="note")
    assert client.sh("cat note") == "shared\n"


def test_a_tokens_tools_and_sessions_are_limited_as_on_a_socket(gateway):
    with PlainHost(gateway, token="narrow-token") as host, PlainHost(gateway) as admin:
        assert host.initialize().is_success
        assert "bash_run" not in host.ask("tools/list").text
        assert "may not call" in host.call("bash_run", command="true")
        stolen = {"Mcp-Session-Id": host.headers["Mcp-Session-Id"]}
        assert admin.ask("ping", headers=stolen).status_code == 404
        with PlainHost(gateway, token="narrow-token") as second:
            refusal = second.initialize()
            assert refusal.status_code == 429 and refusal.headers["Retry-After"]
            host.delete(host.url)
            unacceptable = second.ask("initialize", INITIALIZE, headers={"Accept": "text/html"})
            assert unacceptable.status_code == 406  # which must not keep the one place
            wait_for(lambda: second.initialize().is_success)
            second.delete(second.url)


def test_a_ticket_opens_one_session_and_keeps_it(gateway, client):
    ticket = client.call("ticket:create")["ticket"]
    with PlainHost(gateway, token=ticket) as host, PlainHost(gateway, token=ticket) as thief:
        host.initialize()
        assert thief.initialize().status_code == 401
        assert "exit_code: 0" in host.call("bash_run", command="true")
        host.delete(host.url)
        assert host.ask("ping").status_code == 401


def test_origins(gateway):
    with PlainHost(gateway) as host:
        for name in "evil.example", f"rebound.example:{gateway.port}":
            page = {"Origin": f"http://{name}", "Host": f"rebound.example:{gateway.port}"}
            assert host.ask("initialize", INITIALIZE, headers=page).status_code == 403
        host.headers["Origin"] = "http://localhost:6274"
        for response in host.options(host.url), host.ask("ping"), host.initialize():
            assert response.headers["Access-Control-Allow-Origin"] == "http://localhost:6274"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b" " * 2_000_001, 413, "2000000 bytes"),
        (b"[" + b"1," * 10_000 + b"1]", 413, "max_frame_values"),
        (b"{", 400, "-32700"),
        (b"[" * 5000, 400, "-32700"),
    ],
    ids=["long", "many values", "broken", "deep"],
)
def test_a_bad_body_is_refused_and_the_session_lives_on(gateway, body, status, cause):
    with PlainHost(gateway) as host:
        as_json = {"Content-Type": "application/json"}
        assert host.post(host.url, content=body, headers=as_json).status_code in (400, 413)
        host.initialize()
        refusal = host.post(host.url, content=body, headers=as_json)
        assert refusal.status_code == status and cause in refusal.text
        assert host.ask("ping").is_success


def test_the_url_takes_a_sockets_options(gateway):
    with PlainHost(gateway, "cwd=/tmp") as host:
        host.initialize()
        assert "cwd: /tmp\n" in host.call("bash_run", command="true")
    with PlainHost(gateway, "max_frame=1") as host:
        assert "max_frame must be" in host.initialize().text


def test_after_a_lost_box_the_next_call_has_a_new_one_and_no_more_network(gateway, client):
    def network(**params):
        [session] = sessions(client, "losing")
        with gateway.connect(f"session={session['id']}") as harness:
            return harness.call("session:network", **params)["mode"]

    with PlainHost(gateway, "cwd=/tmp&label=losing") as host:
        host.initialize()
        network(mode="none")
        for _ in range(2):
            started = host.call("bash_run", command="sleep 876 &")
            assert "new session" in started and "cwd: /tmp\n" in started
            [sleep] = wait_for(lambda: [p for p in gateway.boxed("sleep") if "876" in p.cmdline()])
            next(p for p in sleep.parents() if "towline-supervisor" in p.cmdline()).kill()
            assert "The next call begins" in host.call("bash_run", command="sleep 9")
        host.call("file_write", path="a", content=(words := "session:reset gives a new one."))
        assert words in host.call("file_edit", path="a", old=words.upper()[:3] + words[3:], new="")
        assert words in host.call("file_read", path="a")
        assert network() == "none"


def test_first_requests_that_come_together_open_one_session(gateway, client):
    with PlainHost(gateway, "name=rush&workspace=rush") as host, ThreadPoolExecutor() as pool:
        assert all(answer.is_success for answer in pool.map(host.ask, ["ping"] * 4))
        assert len(sessions(client, "rush")) == 1
        host.call("file_write", path="kept", content="still here")
        host.delete(host.url)
        assert "still here" in host.call("file_read", path="kept")


async def test_idleness_changes_of_tools_guessing_and_stopping(tmp_path):
    config = {"server": {"mcp_idle_timeout": 2}, "resources": {"notes": notes(scope="shared")}}
    changed = anyio.Event()

    async def notice(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        wait_for_tools(gateway, "notes:trigger_tool_change")
        async with over_http(gateway, "label=listening", message_handler=notice) as host:
            await host.list_tools()
            async with (
                over_http(gateway, "name=modern") as modern,
                modern.listen(tools_list_changed=True) as changes,
            ):
                await modern.call_tool("notes_learn", {"name": "extra"})
                await anext(aiter(changes))
            await changed.wait()
            with PlainHost(gateway, "label=absent") as absent:
                absent.initialize()
                await anyio.to_thread.run_sync(wait_for, lambda: not sessions(client, "absent"))
                assert absent.ask("ping").status_code == 404
            assert sessions(client, "listening") and not sessions(client, "modern")

            with PlainHost(gateway, "name=a") as guesser:
                tries = [{"Authorization": f"Bearer guess{n}"} for n in range(80)]
                assert {guesser.ask("ping", headers=h).status_code for h in tries} == {401, 429}
            gateway.process.terminate()
            assert await anyio.to_thread.run_sync(gateway.process.wait) == 0


def test_a_gateway_starts_without_the_sdk():
    modules = "gateway.cli.serve, sandbox.server.backends.resources.mcp"
    check = f"import sys, {modules}; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
