"""What a router must do, whatever it is made of. Inherit, and supply a `front` fixture."""

import json
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from tests.gateway.mcp.hosts import PlainHost
from tests.gateway.ports.visiting import seen, start_app, visit
from tests.harness import TIMEOUT, Gateway, wait_for


def front_door(address):
    """The router, as a client sees it."""
    return Gateway(None, f"ws://{address}", None, "")


@contextmanager
def session_on_each_replica(front, query=""):
    """Yield {replica: client}, from connections that name no replica."""
    with ExitStack() as stack:
        clients = {}

        def has_reached_both():
            client = stack.enter_context(front.connect(query))
            if clients.setdefault(client.call("session:info")["replica"], client) is not client:
                client.socket.close()
            return len(clients) == 2

        wait_for(has_reached_both)
        yield clients


class RoutingSuite:
    def test_an_mcp_session_finds_its_replica(self, front):
        with PlainHost(front) as host:
            host.initialize()
            host.call("bash_run", command="name=kept")
            for _ in range(6):  # or luck could have found it
                assert "kept" in host.call("bash_run", command="echo $name")
            assert host.ask("ping", {"_meta": {"padding": "x" * 2_000_000}}).is_success
            # Progress arrives while the command runs, so nothing buffers it.
            call = {"name": "bash_run", "arguments": {"command": "echo begun; sleep 200"}}
            request = {"jsonrpc": "2.0", "id": 2, "method": "tools/call"}
            request["params"] = call | {"_meta": {"progressToken": 1}}
            with host.stream("POST", host.url, json=request) as response:
                assert any("begun" in line for line in response.iter_lines())
            assert host.delete(host.url).is_success
        with PlainHost(front, "name=a") as host:
            assert "&replica=" in host.ask("ping").text

    def test_a_resume_finds_its_replica(self, front):
        with session_on_each_replica(front, "linger=60") as clients:
            for replica, client in clients.items():
                key = client.call("session:info")["resume_key"]
                client.call("bash:run", command=f"name={replica}", stream=False)
                # Progress events may have come too; the two answers to session:info are certain.
                received = 3 + len(client.events(3))
                for _ in range(3):  # or luck could have found it
                    client.drop()
                    client = front.connect(f"received={received}&replica={replica}", token=key)
                    assert json.loads(client.socket.recv(TIMEOUT))["method"] == "session:resumed"
                    assert client.sh("echo $name", stream=False) == f"{replica}\n"
                    received += 1
                client.socket.close()

    def test_a_ticket_and_a_watcher_find_their_replica(self, front):
        with session_on_each_replica(front) as clients:
            for replica, client in clients.items():
                id = client.call("session:info")["id"]
                for _ in range(3):
                    ticket = client.call("ticket:create", watch=id)
                    assert ticket["replica"] == replica
                    with front.connect(f"replica={replica}", token=ticket["ticket"]) as watcher:
                        event = watcher.next_event(watcher.start("session:watch"))
                        assert (event["type"], event["data"]["session"]) == ("ready", id)

    def test_a_preview_finds_its_replica_and_streams(self, front):
        router = urlsplit(front.url).hostname
        with session_on_each_replica(front) as clients:
            for client in clients.values():
                [url] = start_app(client, 3000)
                for _ in range(3):
                    body = bytes(5_000_000)
                    request = seen(url, "/?replica=other", "POST", body=body, address=router)
                    assert request["path"] == "/?replica=other"
                with visit(url, "/events", address=router) as response:
                    assert response.readline() == b"first\n"
