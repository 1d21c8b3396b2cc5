"""Indexing from the workspace and from the command line."""

import base64
import json

import pytest

from tests.harness import towline
from tests.sandbox.documents.samples import make_pdf
from tests.sandbox.rag.helpers import DOCUMENTS, collections, ids, prose, serving, whole

CSV = 'id,name,price\nk1,"Café, large",12\nk2,Grüner Tee für zwei,3.5\n'


@pytest.fixture(scope="module")
def config():
    config = serving(embedder=None, read_only=["hand*"], max_session_chunks=50, path="store")
    config["resources"]["upload"] = {"backend_class": "tests.sandbox.rag.upload.Upload"}
    return config


def index(client, files, paths=(".",), **params):
    for path, content in files.items():
        data = content if isinstance(content, bytes) else content.encode()
        client.call("upload:write", path=path, data=base64.b64encode(data).decode())
    return client.call("rag:index", paths=paths, **{"collection": "session"} | params)


def best(client, query, **params):
    return client.call("rag:search", query=query, collection="session", **params)["results"][0]


def test_each_format_is_read(client):
    files = {
        "docs/notes.txt": "An albatross.",
        "docs/deep/read me.md": '# Title\n\nA badger in a café: `<meta charset="latin1">`',
        "page.HTML": "<title>Zoo</title><script>hidden()</script><p>A <b>cheetah</b>.",
        "paper.pdf": make_pdf("", "A dolphin.", "", "An elephant.", title="Beasts"),
        "menu.csv": CSV,
        "posts.jsonl": '{"_id": 7, "title": "Fox", "text": "Red.", "metadata": {"legs": 4}}\n'
        + json.dumps({"_id": 8, "question": "Gnu?", "answer": prose("veldt", 20)}),
    }
    result = index(client, files, metadata={"batch": 1})
    assert (result["documents"], result["skipped"]) == (8, [])
    assert best(client, "albatross")["metadata"] == {"batch": 1, "path": "docs/notes.txt"}
    assert best(client, "badger")["text"] == files["docs/deep/read me.md"]
    page = best(client, "cheetah")
    assert (page["text"], page["metadata"]["title"]) == ("A **cheetah**.", "Zoo")
    assert [best(client, beast)["page"] for beast in ("dolphin", "elephant")] == [2, 4]
    tea = best(client, "tee", where={"price": {"$lt": 5}})
    assert (tea["id"], tea["text"]) == (
        "menu.csv#k2",
        "id: k2\nname: Grüner Tee für zwei\nprice: 3.5",
    )
    assert best(client, "fox", where={"legs": 4})["id"] == "posts.jsonl#7"
    assert best(client, "veldt", where={"question": "Gnu?"})["id"] == "posts.jsonl#8"


@pytest.mark.parametrize(
    "saved",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").encode("cp1252"),
        CSV.replace(",", "\t").replace("\t large", ", large").encode("utf-16"),
        'sep=;\nid;name;price;\n\nk1; "Café, large"; 12;\n;;;\nk2;Grüner Tee für zwei;3.5',
        "Menu of the day,,\n\n" + CSV,
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(client, saved):
    index(client, {"clean.csv": CSV, "saved.csv": saved})
    for key in ("k1", "k2"):
        clean, other = (
            client.call("rag:get", id=f"{name}.csv#{key}", collection="session")
            for name in ("clean", "saved")
        )
        assert other["text"] == clean["text"]
        assert other["metadata"] == clean["metadata"] | {"path": "saved.csv"}


def test_cells_are_numbers_only_where_that_is_beyond_doubt(client):
    table = "size;zip;price\n1.5E+01;10115;1.234\nn/a;01067;12,5\n"
    [warning] = index(client, {"t.csv": table})["warnings"]
    assert "'price'" in warning and "'12,5'" in warning
    found = best(client, "size", where={"size": {"$gt": 10}})
    assert found["metadata"] == {"path": "t.csv", "size": 15, "zip": "10115", "price": "1.234"}


def test_each_skipped_file_is_named_with_its_cause(client):
    causes = {
        "tool.bin": (b"\x7fELF\x02\x01\0\0", "not text"),
        "broken.pdf": (b"%PDF-1.7 nonsense", "PDF"),
        "locked.pdf": (make_pdf("x", password="p"), "password"),
        "blank.txt": (" \n", "no text"),
        "cut.jsonl": ('{"text": "a"}\n{"text": ', "line 2"),
        "wide.csv": ("a,b\n1,2\n1,2\n1,2,3\n", "line 4"),
        "open.csv": ('a,b\n1,"2\n3,4\n', "line 2"),
        ".env": ("SECRET=1", "hidden"),
    }
    index(client, {name: data for name, (data, _) in causes.items()} | {"good.txt": "Fine."}, [])
    client.call("upload:shell", command="ln -s . loop; mkfifo pipe; truncate -s 65M big; >$'\\xff'")
    expected = {name: cause for name, (_, cause) in causes.items()}
    expected |= {"loop": "link", "pipe": "regular", "big": "64 MiB", "\ufffd": "UTF-8"}
    expected |= {"absent": "No such file"}

    call = client.start("rag:index", paths=[".", "absent", "good.txt"], collection="session")
    result = client.finish(call)
    assert result["documents"] == 1
    reasons = {skipped["path"]: skipped["reason"] for skipped in result["skipped"]}
    assert reasons.keys() == expected.keys()
    assert all(cause in reasons[name] for name, cause in expected.items()), reasons
    events = [event["data"] for event in client.events(call)]
    assert [event["skipped"] for event in events if "skipped" in event] == result["skipped"]
    assert events[-1]["done"] == events[-1]["total"]
    assert index(client, {}, [".env"])["documents"] == 1


def test_a_file_indexed_again_loses_its_old_records_unless_it_is_broken(client):
    index(client, {"t.csv": "beast\nant\nbee\ncow\n", "u.csv": "beast\ndog\n"})
    index(client, {"t.csv": "beast\nbee\n"}, ["t.csv"])
    assert sorted(ids(client, "beast", collection="session")) == ["t.csv#1", "u.csv#1"]
    assert index(client, {"t.csv": 'beast\n"eel\n'}, ["t.csv"])["documents"] == 0
    assert ids(client, "bee", collection="session") == ["t.csv#1"]
    assert client.call("rag:delete", ids=["t.csv"], collection="session") == {"deleted": 1}


def test_paths_are_the_box_s_and_never_the_host_s(client, gateway):
    result = index(client, {}, [str(gateway.directory / "config.json")])
    assert result["documents"] == 0 and "No such file" in result["skipped"][0]["reason"]


def test_the_session_collection_has_a_limit(client):
    documents = [{"id": str(n), "text": "word"} for n in range(51)]
    for _ in range(2):  # replacing takes no more room
        client.call("rag:index", documents=documents[:50], collection="session")
    failure = client.error("rag:index", documents=documents[50:], collection="session")
    assert failure.code == -32004 and "max_session_chunks" in failure.message


def test_without_an_embedder_search_is_by_keyword(client):
    client.call("rag:index", documents=DOCUMENTS, collection="session")
    assert ids(client, "kitten", collection="session") == ["cats"]
    assert client.error("rag:search", query="x", mode="vector").code == -32003


def test_results_are_cut_to_fit_a_frame(client, collection):
    documents = [{"id": str(n), "text": "word"} for n in range(100)]
    client.call("rag:index", documents=documents, metadata={"x": "y" * 8000}, collection=collection)
    found = client.call("rag:batch_search", queries=["word"] * 4, top_k=100, collection=collection)
    assert found["truncated"]
    assert all(25 < len(passages) < 35 for passages in found["results"])


def test_an_operator_loads_a_collection_that_sessions_can_only_read(client, gateway):
    docs = gateway.directory / "docs"
    docs.mkdir()
    (docs / "logo.png").write_bytes(b"\x89PNG\0")
    for word, replaced in (("Holidays", 0), ("Expenses", 1)):
        (docs / "rules.md").write_text(word)
        run = towline(gateway.directory, "index", "--collection", "handbook", "docs/")
        assert run.returncode == 0, run.stderr
        assert f"Documents: 1 ({replaced} replaced)" in run.stdout
        assert f"Skipped {docs}/logo.png: not text" in run.stderr
        assert whole(client, f"{docs}/rules.md", collection="handbook") == word
        assert ids(client, word, collection="handbook") == [f"{docs}/rules.md"]

    assert (gateway.directory / "store/handbook.lance").is_dir()
    assert collections(client)["handbook"]["read_only"]
    for name in ("handbook", "HandBook", "hand-new"):
        assert client.error("rag:index", documents=DOCUMENTS, collection=name).code == -32005
    assert client.error("rag:delete", ids=["x"], collection="handbook").code == -32005
    assert client.error("rag:delete", drop=True, collection="handbook").code == -32005


def test_the_command_fails_for_a_path_that_is_not_there(gateway):
    run = towline(gateway.directory, "index", "config.json", "absent.md")
    assert run.returncode == 1 and "absent.md: No such file" in run.stderr
    assert towline(gateway.directory, "index", "--collection", "../x", ".").returncode == 2
