"""Collections belong to owners, and only the operator can share them."""

import base64
import fcntl
import os
import shutil
from pathlib import Path

import pytest

from sandbox.owner import Owner
from tests.harness import TOKEN, run_gateway, towline
from tests.sandbox.rag.helpers import collections, ids, prose, serving, whole

# Written by the releases that brought them in. Never write them again: they stand for users' data.
FORMAT_1 = Path(__file__).parent / "format_1.tar.gz"
OWNERS_1 = Path(__file__).parent / "owners_1.tar.gz"

NAMES = ["ann", "Ann", "../..", "main", "a/b", "é", "e\u0301", "\0", " ", "x" * 256]


def with_tokens(**settings):
    tokens = {name: {"token": f"secret-{name}"} for name in ("a", "b", "shop")}
    return serving(path="store", **{"embedder": None} | settings) | {"server": {"tokens": tokens}}


@pytest.fixture(scope="module")
def config():
    return with_tokens(read_only=["hand*"], shared=["team-*"], max_collections=3, max_owner_mib=1)


def connect(gateway, token, **ticket):
    """A session of the token named, or with any parameters, of a ticket that it creates."""
    client = gateway.connect(token=TOKEN if token == "main" else f"secret-{token}")
    if not ticket:
        return client
    with client:
        return gateway.connect(token=client.call("ticket:create", **ticket)["ticket"])


def put(client, text, collection="default"):
    return client.call("rag:index", documents=[{"id": "1", "text": text}], collection=collection)


def refusal(client, collection):
    return client.error("rag:index", documents=[{"id": "1", "text": "x"}], collection=collection)


def test_two_tokens_index_one_id_and_one_drops_the_collection(gateway):
    with connect(gateway, "a") as a, connect(gateway, "b") as b:
        assert put(a, "walrus")["replaced"] == put(b, "penguin")["replaced"] == 0
        assert (whole(a, "1"), whole(b, "1")) == ("walrus", "penguin")
        assert (ids(a, "walrus"), ids(a, "penguin"), ids(b, "walrus")) == (["1"], [], [])
        assert b.call("rag:delete", drop=True) == {"deleted": 1}
        assert (whole(a, "1"), ids(b, "walrus penguin")) == ("walrus", [])
    assert not (gateway.directory / "store/owners-1" / Owner("b").key).exists()


def test_any_name_is_an_owner_of_its_own(gateway):
    for number, name in enumerate(NAMES):
        with connect(gateway, "shop", owner=name) as client:
            put(client, f"text {number}")
    for number, name in enumerate(NAMES):
        with connect(gateway, "shop", owner=name) as client:
            assert whole(client, "1") == f"text {number}"
    for token, ticket in [("shop", {}), ("b", {"owner": "ann"}), ("main", {"owner": "ann"})]:
        with connect(gateway, token, **ticket) as client:
            assert collections(client) == {}


def test_another_s_collection_answers_exactly_as_one_that_does_not_exist(gateway):
    def answers():
        with connect(gateway, "b", owner="curious") as client:
            return [collections(client)] + [
                client.error(method, collection=name, **params).message
                for name in ("payroll", "payrol")
                for method, params in [
                    ("rag:search", {"query": "x"}),
                    ("rag:get", {"id": "1"}),
                    ("rag:delete", {"ids": ["1"]}),
                    ("rag:delete", {"drop": True}),
                ]
            ]

    before = answers()
    for token in ("main", "b"):
        with connect(gateway, token) as client:
            put(client, "x", "payroll")
    assert answers() == before
    assert not (gateway.directory / "store/owners-1" / Owner("b", "curious").key).exists()
    for token in ("main", "b"):
        with connect(gateway, token) as client:
            client.call("rag:delete", collection="payroll", drop=True)


def test_a_ticket_reaches_its_token_s_collections_only_if_it_inherits_them(gateway, client):
    put(client, "walrus")
    with connect(gateway, "main", inherit_owner=True) as heir:
        assert whole(heir, "1") == "walrus"
    with connect(gateway, "main", ttl=60) as anonymous:
        assert (ids(anonymous, "walrus"), collections(anonymous)) == ([], {})
        for failure in (refusal(anonymous, "default"), anonymous.error("rag:delete", drop=True)):
            assert failure.code == -32005
            assert "`owner`" in failure.message and "'session'" in failure.message
        put(anonymous, "penguin", "session")
        assert ids(anonymous, "penguin", collection="session") == ["1"]
    assert client.call("rag:delete", drop=True) == {"deleted": 1}


@pytest.mark.parametrize(
    "params", [{"owner": ""}, {"owner": "x" * 257}, {"owner": "a", "inherit_owner": True}]
)
def test_a_ticket_s_owner_must_be_clear(client, params):
    assert client.error("ticket:create", **params).code == -32602


def test_a_session_keeps_its_owner_through_a_reset_and_is_listed_with_it(gateway):
    with connect(gateway, "a", owner="bo") as customer, connect(gateway, "a") as token:
        put(customer, "walrus")
        id = customer.call("session:reset")["id"]
        assert whole(customer, "1") == "walrus"
        listed = {s["id"]: (s["token"], s["owner"]) for s in token.call("session:list")["sessions"]}
        assert listed[id] == ("a", "bo")


def test_shared_and_read_only_collections_are_seen_by_all(gateway, tmp_path):
    (tmp_path / "rules.md").write_text("Holidays")
    assert not towline(gateway.directory, "index", "--collection", "handbook", tmp_path).returncode
    with connect(gateway, "a") as a, connect(gateway, "b", ttl=60) as anonymous:
        put(a, "walrus", "team-notes")
        assert put(anonymous, "penguin", "team-notes")["replaced"] == 1
        for client in (a, anonymous):
            assert whole(client, "1", collection="team-notes") == "penguin"
            assert len(ids(client, "holidays", collection="handbook")) == 1
            assert refusal(client, "handbook").code == refusal(client, "HAND-new").code == -32005
        seen = {name: (c["shared"], c["read_only"]) for name, c in collections(anonymous).items()}
        assert seen == {"handbook": (True, True), "team-notes": (True, False)}
        a.call("rag:delete", collection="team-notes", drop=True)
    shutil.rmtree(gateway.directory / "store/handbook.lance")


def test_one_owner_cannot_use_up_another_s_collections(gateway, client):
    with connect(gateway, "a", owner="greedy") as greedy, connect(gateway, "b") as b:
        for prefix, said in (("own", "You have 3"), ("team", "3 shared")):
            for number in range(3):
                put(greedy, "x", f"{prefix}-{number}")
            assert said in refusal(greedy, f"{prefix}-3").message
        for other in (client, b):
            put(other, "x", "own-3")
            other.call("rag:delete", collection="own-3", drop=True)
        for number in range(3):
            greedy.call("rag:delete", collection=f"team-{number}", drop=True)


def test_an_owner_s_share_of_the_disk_is_limited(gateway):
    with connect(gateway, "a", owner="big") as big, connect(gateway, "a", owner="small") as small:
        put(big, base64.b64encode(os.urandom(2**20)).decode())
        failure = refusal(big, "more")
        assert failure.code == -32004 and "max_owner_mib" in failure.message
        put(small, "x")
        big.call("rag:delete", drop=True)
        put(big, "x", "more")


@pytest.mark.slow
def test_the_operator_indexes_for_a_token_or_an_owner(gateway, tmp_path):
    (tmp_path / "a.md").write_text("walrus")
    command = [gateway.directory, "index", tmp_path, "--collection"]
    assert not towline(*command, "kb", "--token", "shop", "--owner", "cy").returncode
    with connect(gateway, "shop", owner="cy") as cy, connect(gateway, "shop") as shop:
        assert ids(cy, "walrus", collection="kb") == [str(tmp_path / "a.md")]
        assert "kb" not in collections(shop)
    run = towline(*command, "kb", "--token", "secret-shop")
    assert run.returncode == 1 and "main, a, b, shop" in run.stderr and "secret" not in run.stderr
    run = towline(*command, "handbook", "--token", "shop")
    assert run.returncode == 1 and "Leave out --token" in run.stderr


def test_stored_collections_open_whole_for_their_owners_alone(tmp_path):
    for archive in (FORMAT_1, OWNERS_1):
        shutil.unpack_archive(archive, tmp_path / "store")
    # `notes` has become shared since its owners made theirs.
    with run_gateway(tmp_path, with_tokens(shared=["notes"])) as gateway:
        with connect(gateway, "main") as main:
            assert list(collections(main)) == ["format-1"]
            assert whole(main, "long", collection="format-1") == prose("東京 walrus", 60)
            put(main, "For everybody.", "notes")
        for token, ticket, text in [
            ("shop", {}, "The shop's own."),
            ("shop", {"owner": "Zoë/1"}, "A customer's."),
            ("a", {}, "For everybody."),
            ("main", {"owner": "main"}, "For everybody."),
        ]:
            with connect(gateway, token, **ticket) as client:
                shared = {name: info["shared"] for name, info in collections(client).items()}
                assert shared == {"notes": text == "For everybody."}
                assert whole(client, "1", collection="notes") == text
                assert ids(client, text, collection="notes") == ["1"]


def test_a_collection_that_is_slow_to_open_delays_no_other_owner(gateway):
    with connect(gateway, "a", owner="slow") as slow, connect(gateway, "b", owner="quick") as quick:
        with (gateway.directory / "store/.creating").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            call = slow.start("rag:index", documents=[{"id": "1", "text": "x"}])
            for _ in range(10):
                put(quick, "walrus", "session")
                assert ids(quick, "walrus") == []
        slow.finish(call)


def test_owners_are_kept_apart_under_a_uri_as_for_an_object_store(tmp_path):
    config = with_tokens()
    config["resources"]["rag"]["config"]["path"] = (tmp_path / "bucket").as_uri()
    with run_gateway(tmp_path, config) as gateway, connect(gateway, "a") as a:
        put(a, "walrus")
        for token in ("main", "b"):
            with connect(gateway, token) as other:
                assert collections(other) == {}
                put(other, "penguin")
        assert whole(a, "1") == "walrus"
    assert (tmp_path / "bucket/owners-1" / Owner("a").key / "default.lance").is_dir()
