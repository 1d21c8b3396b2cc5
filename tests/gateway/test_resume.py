import json
import random
from contextlib import suppress

import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.gateway.relay import Relay
from tests.gateway.sample import journal, sample_config, session_id
from tests.harness import wait_for


@pytest.fixture(scope="module")
def config():
    return sample_config(replay_buffer_bytes=20_000, max_linger=100, replica="one")


class ByTheBook:
    """A client that resumes exactly as docs/sessions.md says."""

    def __init__(self, url, token):
        self._url, self._sent, self._received = url, [], 0
        self._socket = connect(f"{url}/?token={token}&linger=60", proxy=None).__enter__()
        self.send("key", "session:info")
        self._key = self.receive()["result"]["resume_key"]

    def send(self, id, method, **params):
        self._sent.append(
            json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        )
        with suppress(ConnectionClosed):  # `receive` resumes, once it has read what is left
            self._socket.send(self._sent[-1])

    def receive(self):
        while True:
            try:
                frame = self._socket.recv(60)
            except ConnectionClosed:
                self._resume()
            else:
                self._received += 1
                return json.loads(frame)

    def close(self):
        self._socket.close()

    def _resume(self):
        url = f"{self._url}/?token={self._key}&received={self._received}&replica=one"
        self._socket = connect(url, proxy=None).__enter__()
        for frame in self._sent[json.loads(self._socket.recv(60))["params"]["received"] :]:
            self._socket.send(frame)


def test_a_hundred_cuts_lose_and_repeat_nothing(gateway):
    chance = random.Random(7)
    cuts = set(chance.sample(range(4000), 100))
    with Relay(gateway.port) as relay:
        client = ByTheBook(relay.url, gateway.token)
        client.send("count", "count", to=4000, padding=200)
        numbers, totals, appends = [], [], 0
        while len(numbers) < 4000 or len(totals) < appends:
            message = client.receive()
            if message.get("method") == "stream":
                numbers.append(number := message["params"]["data"][0])
                if number % 10 == 0 or number in cuts:
                    client.send(appends := appends + 1, "counter:add", amount=1)
                if number in cuts:
                    relay.cut()
            elif message["id"] != "count":
                totals.append(message["result"]["total"])
        client.close()
    assert numbers == list(range(4000)) and totals == list(range(1, appends + 1))
    assert relay.connections > 30


def status(gateway, query, key):
    with pytest.raises(InvalidStatus) as refused:
        gateway.connect(query, token=key)
    return refused.value.response.status_code


def test_producers_pause_while_the_client_is_away(gateway):
    client = gateway.connect("linger=9999")
    info = client.call("session:info")
    assert (info["linger"], info["replica"]) == (100, "one")
    command = "echo up; until [ -e go ]; do sleep 0.02; done; seq 1000000; touch /tmp/finished"
    call = client.start("bash:run", command=command)
    client.next_event(call)
    client.drop()
    with gateway.connect(f"session={info['id']}") as guest:
        # Once `seq` has started, it must be found waiting to write, and stay so.
        blocked = "grep -qs '(seq) S' /proc/[0-9]*/stat"
        guest.sh(f"touch go; until {blocked}; do sleep 0.02; done; sleep 0.5", shell="other")
        assert guest.sh(f"{blocked} && ls /tmp", shell="other") == ""
    assert status(gateway, "received=99999", info["resume_key"]) == 409
    assert status(gateway, "received=2&replica=two", info["resume_key"]) == 421
    assert status(gateway, "received=2", gateway.token) == 410
    with gateway.connect("received=2", token=info["resume_key"]) as resumed:
        assert resumed.finish(call)["exit_code"] == 0
        assert "".join(e["data"] for e in resumed.events(call)).split() == [
            str(n) for n in range(1, 1_000_001)
        ]


@pytest.mark.parametrize(("linger", "ending"), [(100, "close"), (0.3, "drop"), (0, "drop")])
def test_a_clean_close_or_the_deadline_cleans_up(gateway, linger, ending):
    client = gateway.connect(f"linger={linger}")
    id, key = session_id(client), client.call("session:info")["resume_key"]
    client.call("counter:add", amount=1)
    client.drop() if ending == "drop" else client.socket.close()
    wait_for(lambda: "counter cleaned" in journal(gateway, id), timeout=30)
    assert status(gateway, "received=3", key) == 410


def test_resuming_displaces_a_socket_that_seems_open(gateway):
    with gateway.connect("linger=60") as first:
        info = first.call("session:info")
        with gateway.connect("received=1", token=info["resume_key"]) as second:
            assert session_id(second) == info["id"]
            with pytest.raises(ConnectionClosed):
                first.socket.recv(60)
