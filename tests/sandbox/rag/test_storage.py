"""What is stored stays stored: through kills, other processes, upkeep and later releases."""

import fcntl
import shutil
from datetime import timedelta
from pathlib import Path

import lancedb
import pyarrow as pa
import pytest

from sandbox.server.backends.resources.rag.engine.storage.layout import ADDED_IN_FORMAT_2
from tests.harness import alive, run_gateway, wait_for
from tests.sandbox.rag.helpers import DOCUMENTS, collections, engine, ids, prose, serving, whole

# Written by the release that brought in format 1. Never write it again: it stands for users' data.
FORMAT_1 = Path(__file__).parent / "format_1.tar.gz"


def store(gateway):
    return gateway.directory / "data/towline/rag"


def test_a_collection_of_format_1_opens_whole(gateway, client):
    shutil.unpack_archive(FORMAT_1, store(gateway))
    at = {"collection": "format-1"}
    info = collections(client)["format-1"]
    assert (info["format"], info["documents"], info["problem"]) == (1, 5, None)
    assert whole(client, "long", **at) == prose("東京 walrus", 60)
    assert client.call("rag:get", id="cats", **at)["metadata"] == {"n": 3, "tags": ["all", "cats"]}
    assert ids(client, "feline pet", mode="vector", **at)[0] == "cats"
    assert ids(client, "fermenting", mode="keyword", **at) == ["bread"]
    assert ids(client, "東京", mode="keyword", **at) == ["long"]
    assert ids(client, "x", where={"n": {"$gt": 1, "$lt": 2.5}, "tags": "all"}, **at) == ["fault"]
    assert client.call("rag:index", documents=[{"id": "long", "text": "Short."}], **at)["replaced"]
    assert collections(client)["format-1"]["chunks"] == 5

    # That write upgraded it. The old rows are found as before, and new ones by their headings.
    assert collections(client)["format-1"]["format"] == 2
    assert ids(client, "fermenting", mode="keyword", **at) == ["bread"]
    assert ids(client, "feline pet", mode="vector", **at)[0] == "cats"
    client.call("rag:index", documents=[{"id": "new", "text": "## Oslo\n\n### Fees\n\n12"}], **at)
    [found] = client.call("rag:search", query="oslo", mode="keyword", **at)["results"]
    assert found["headings"] == ["Oslo", "Fees"]


def test_an_upgrade_that_was_cut_short_is_finished(gateway, client, tmp_path):
    shutil.unpack_archive(FORMAT_1, tmp_path)
    (tmp_path / "format-1.lance").rename(tmp_path / "half.lance")
    lancedb.connect(tmp_path).open_table("half").add_columns(ADDED_IN_FORMAT_2)
    shutil.move(tmp_path / "half.lance", store(gateway))
    assert ids(client, "fermenting", mode="keyword", collection="half") == ["bread"]
    assert client.call("rag:index", documents=DOCUMENTS, collection="half")["replaced"] == 4


def test_a_collection_of_format_2_opens_whole(gateway, client):
    shutil.unpack_archive(FORMAT_1.with_name("format_2.tar.gz"), store(gateway))
    at = {"collection": "format-2"}
    assert (
        whole(client, "guide.md", **at) == "# Oslo\n\nTrams.\n\n## Parking\n\nIt costs 12 euros.\n"
    )
    found = client.call("rag:search", query="where to leave a car", **at)["results"][0]
    assert (found["headings"], found["lines"]) == (["Oslo", "Parking"], [5, 7])
    [found] = client.call("rag:search", query="paulo", mode="keyword", **at)["results"]
    assert (found["sheet"], found["row"]) == ("Fees", 5)
    assert client.call("rag:index", documents=DOCUMENTS, **at)["documents"] == 4


@pytest.mark.parametrize(
    ("stamp", "said"),
    [({"towline": '{"format": 3, "embedder": {}}'}, "format 3"), (None, "didn't make")],
)
def test_other_tables_are_refused_by_name_and_left_alone(gateway, client, collection, stamp, said):
    db = lancedb.connect(store(gateway))
    db.create_table(collection, pa.table({"id": ["a"]}, metadata=stamp))
    assert said in client.error("rag:search", query="x", collection=collection).message
    assert said in client.error("rag:index", documents=DOCUMENTS, collection=collection).message
    assert said in client.error("rag:delete", drop=True, collection=collection).message
    assert said in collections(client)[collection]["problem"]
    assert db.open_table(collection).version == 1


def test_a_collection_whose_creation_was_cut_short_can_be_made_again(gateway, client, collection):
    (store(gateway) / f"{collection}.lance/_transactions").mkdir(parents=True)
    assert collection not in collections(client)
    assert client.call("rag:index", documents=DOCUMENTS, collection=collection)["documents"] == 4


def test_a_cancelled_write_leaves_the_old_document(client, collection):
    client.call("rag:index", documents=[{"id": "d", "text": "Old."}], collection=collection)
    new = [{"id": "d", "text": prose("walrus", 100_000)}]
    call = client.start("rag:index", documents=new, collection=collection)
    client.next_event(call)
    client.call("call:cancel", id=call)
    assert client.failure(call).code == -32800
    assert whole(client, "d", collection=collection) == "Old."


@pytest.mark.slow
def test_the_engine_is_restarted_and_a_session_is_told_what_it_lost(gateway, client, collection):
    for name in (collection, "session"):
        client.call("rag:index", documents=DOCUMENTS, collection=name)
    new = [{"id": "cats", "text": prose("walrus", 100_000)}]
    call = client.start("rag:index", documents=new, collection=collection)
    client.next_event(call)
    engine(gateway).kill()
    assert "stopped unexpectedly" in client.failure(call).message
    assert whole(client, "cats", collection=collection) == DOCUMENTS[3]["text"]
    assert "again" in client.error("rag:search", query="x", collection="session").message
    assert ids(client, "x", collection="session") == []


def test_killing_the_gateway_loses_no_acknowledged_write_and_tears_no_document(tmp_path):
    versions = [prose(f"version{n}", 2000 if n % 2 else 500) for n in range(12)]
    with run_gateway(tmp_path, serving(embedder=None)) as gateway, gateway.connect() as client:
        calls = [client.start("rag:index", documents=[{"id": "d", "text": v}]) for v in versions]
        client.finish(calls[4])
        children = gateway.descendants()
        gateway.process.kill()
        wait_for(lambda: not alive(children))
    with run_gateway(tmp_path, serving(embedder=None)) as gateway, gateway.connect() as client:
        text = whole(client, "d")
        assert text in versions[4:]
        found = [n for n in range(12) if ids(client, f"version{n}")]
        assert found == [versions.index(text)]


@pytest.mark.slow
def test_two_gateways_share_a_path(tmp_path):
    config = serving(embedder=None, path=str(tmp_path / "shared"))
    with (
        run_gateway(tmp_path / "a", config, ready=False) as a,
        run_gateway(tmp_path / "b", config) as b,
        a.connect() as first,
        b.connect() as second,
    ):
        assert ids(first, "x") == []
        writers = {first: prose("walrus", 200), second: prose("penguin", 50)}
        for id in map(str, range(8)):  # both write each id at once; the first also makes the table
            calls = {
                client: client.start("rag:index", documents=[{"id": id, "text": text}])
                for client, text in writers.items()
            }
            for client, call in calls.items():
                client.finish(call)
            assert whole(first, id) == whole(second, id)
            assert whole(first, id) in writers.values()
        assert collections(first)["default"]["documents"] == 8
        assert len({*ids(first, "walrus", top_k=99)} & {*ids(first, "penguin", top_k=99)}) == 0

        second.call("rag:delete", drop=True)
        assert ids(first, "sentence") == []
        for document in DOCUMENTS[:2]:  # made anew, up to the same version, between two searches
            second.call("rag:delete", drop=True)
            second.call("rag:index", documents=[document])
            assert ids(first, "moon yeast") == [document["id"]]


def test_a_collection_that_another_process_is_making_is_not_overwritten(tmp_path):
    with run_gateway(tmp_path, serving(path="store")) as gateway, gateway.connect() as client:
        with (tmp_path / "store/.creating").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            new = [{"id": "new", "text": "New."}]
            call = client.start("rag:index", documents=new, collection="format-1")
            waiting = f"-> FLOCK ADVISORY WRITE {engine(gateway).pid} "
            wait_for(lambda: waiting in " ".join(Path("/proc/locks").read_text().split()))
            shutil.unpack_archive(FORMAT_1, tmp_path / "store")
        client.finish(call)
        assert collections(client)["format-1"]["documents"] == 6


def test_searches_see_whole_documents_while_another_session_writes_and_drops(gateway, client):
    versions = ["A walrus.\n\n" + prose("sea", 60), "A penguin."]
    with gateway.connect() as writer:
        for round in range(12):
            calls = [
                writer.start("rag:index", documents=[{"id": "d", "text": versions[round % 2]}])
            ]
            if round % 3 == 2:
                calls.append(writer.start("rag:delete", drop=True))
            for _ in range(10):
                found = client.call("rag:search", query="walrus penguin", mode="keyword")["results"]
                assert [passage["text"][:9] for passage in found] in (
                    [],
                    ["A walrus."],
                    ["A penguin"],
                )
            for call in calls:
                writer.finish(call)


def test_no_depth_of_nesting_harms_the_engine(gateway, client):
    before = engine(gateway)
    for depth in range(900, 1010, 2):
        where = '{"a":' * depth + "1" + "}" * depth
        params = f'{{"query":"x","where":{where}}}'
        reply = client.exchange(
            f'{{"jsonrpc":"2.0","id":0,"method":"rag:search","params":{params}}}'
        )
        assert reply["error"]["code"] not in (-32001, -32603), reply
    assert engine(gateway) == before


@pytest.mark.filterwarnings("ignore:optimize")
def test_deleted_text_leaves_the_disk_with_the_old_versions(gateway, client, collection, tmp_path):
    documents = [{"id": str(n), "text": f"secret{n}."} for n in range(50)]
    client.call("rag:index", documents=documents, collection=collection)
    client.call("rag:delete", ids=["7"], collection=collection)
    folder = store(gateway) / f"{collection}.lance"
    wait_for(lambda: len(list(folder.glob("data/*.lance"))) > 1)
    client.call("rag:delete", where={"absent": 1}, collection=collection)  # waits for the upkeep

    # The gateway would take two minutes to remove them, so that is done here, to a copy.
    shutil.copytree(folder, tmp_path / folder.name)
    copy = lancedb.connect(tmp_path).open_table(collection)
    copy.optimize(cleanup_older_than=timedelta(0))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.lance") if path.is_file())
    assert b"secret8." in stored and b"secret7." not in stored


def test_upkeep_indexes_and_compacts_by_itself(gateway, client, collection):
    documents = [{"id": str(n), "text": f"item {n}", "metadata": {"n": n}} for n in range(300)]
    client.call("rag:index", documents=documents, collection=collection)
    for document in DOCUMENTS:
        client.call("rag:index", documents=[document], collection=collection)

    def tidy():
        table = lancedb.connect(store(gateway)).open_table(collection)
        left = {index.columns[0]: index.num_unindexed_rows for index in table.list_indices()}
        fragments = table.stats()["fragment_stats"]["num_fragments"]
        return len(left) == 4 and not any(left.values()) and fragments < 5

    wait_for(tidy)
    assert ids(client, "feline pet", collection=collection)[0] == "cats"
    narrow = ids(client, "feline pet", collection=collection, where={"n": {"$gte": 297}})
    assert sorted(narrow) == ["297", "298", "299"]
    assert len(ids(client, "item", collection=collection, where={"n": {"$ne": 1}}, top_k=99)) == 99
