"""Guesses at secrets are slowed, and real clients at the guesser's address are spared."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets import InvalidStatus

from gateway.auth.throttle import BURST
from tests.harness import TOKEN, run_gateway, towline, wait_for

LONG = "a-long-token-" + "0123456789" * 2


def serve(directory, **server):
    server["tokens"] = {"long": {"token": LONG}}
    return run_gateway(directory, {"server": server, "resources": {}})


def status(gateway, secret, query="", forwarded=None):
    headers = {"Authorization": f"Bearer {secret}"}
    if forwarded:
        headers["X-Forwarded-For"] = forwarded
    if query == "/metrics":
        return gateway.get(query, headers)[0]
    try:
        with gateway.connect(query, additional_headers=headers):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


def status_amid_guesses(gateway, secret, guesser=None, client=None):
    """The worst that a secret gets just after the allowance has been used up."""
    guesses = (f"guess-{time.time()}-{n}"[-25:] for n in range(1000))
    statuses = []
    for _ in range(3):
        wait_for(lambda: status(gateway, next(guesses), forwarded=guesser) == 429)
        statuses.append(status(gateway, secret, forwarded=client))
    return max(statuses)


@pytest.mark.parametrize(("query", "wrong"), [("", 401), ("/metrics", 401), ("received=0", 410)])
def test_parallel_guesses_past_the_allowance_are_not_looked_at(tmp_path, query, wrong):
    with serve(tmp_path) as gateway, ThreadPoolExecutor(20) as threads:
        began = time.monotonic()
        counts = Counter(threads.map(lambda n: status(gateway, f"guess-{n}", query), range(100)))
        assert counts.keys() == {wrong, 429}
        assert BURST <= counts[wrong] <= BURST + 1 + time.monotonic() - began
        assert status_amid_guesses(gateway, TOKEN) == 429  # or 429 would just mean "wrong"
        wait_for(lambda: status(gateway, TOKEN) == 101)


def test_long_secrets_get_in_beside_a_guesser(tmp_path):
    with serve(tmp_path) as gateway, gateway.connect("linger=60") as client:
        ticket, key = client.call("ticket:create")["ticket"], client.call("session:info")
        assert status_amid_guesses(gateway, LONG) == 101
        assert status(gateway, ticket) == 101
        assert status(gateway, key["resume_key"], "received=2") == 101


@pytest.mark.parametrize(("query", "wrong"), [("", 401), ("received=0", 410)])
def test_wrong_tickets_and_keys_get_the_true_answer_late(tmp_path, query, wrong):
    with serve(tmp_path) as gateway:

        def is_delayed():
            began = time.monotonic()
            assert status(gateway, f"{LONG}{began}", query) == wrong
            return time.monotonic() - began > 0.9

        wait_for(is_delayed, 20)
        assert status(gateway, TOKEN) == 101


def test_a_client_with_an_old_token_or_none_locks_nobody_out(tmp_path):
    with serve(tmp_path) as gateway:
        for _ in range(2 * BURST):
            assert status(gateway, "old-token") == gateway.get("/metrics")[0] == 401
        assert status(gateway, TOKEN) == 101


@pytest.mark.parametrize(
    ("proxies", "guesser", "client", "expected"),
    [
        (["127.0.0.0/8"], "192.0.2.1", "192.0.2.2", 101),
        (["127.0.0.1"], "192.0.2.1", "192.0.2.2, 192.0.2.1", 429),
        (["127.0.0.1"], "2001:db8::1", "2001:db8::2", 429),
        (["127.0.0.1"], "nonsense", None, 429),
        ([], "192.0.2.1", "192.0.2.2", 429),
    ],
)
def test_only_a_trusted_proxy_tells_clients_apart(tmp_path, proxies, guesser, client, expected):
    with serve(tmp_path, trusted_proxies=proxies) as gateway:
        assert status_amid_guesses(gateway, TOKEN, guesser, client) == expected


def test_a_bad_proxy_address_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"server": {"trusted_proxies": ["nginx"]}}')
    done = towline(tmp_path, "serve", "--port", "0")
    assert done.returncode == 2 and "trusted_proxies" in done.stderr
