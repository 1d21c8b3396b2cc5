"""Indexing from the workspace and from the command line."""

import base64
import gzip
import json
import shutil
from contextlib import ExitStack

import pytest

from tests.harness import towline
from tests.sandbox.documents.samples import FILLED_FORM, SCAN, make_pdf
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


@pytest.mark.parametrize(
    ("table", "value", "warned"),
    [
        ("a;n\nx;1.200\ny;7\n", "1.200", True),
        ("a\tn\nx\t1.200\n2,5\t7\n", "1.200", True),
        ("a;n\nx;1.200\ny;7.5\n", 1.2, False),
        ("a,n\nx,1.200\n", 1.2, False),
        ("a,n\nx,1e-05\n", 0.00001, False),
        ("a,n\nx,31/01/2024\n", "31/01/2024", True),
        ("a,n\nx,2024-01-31\n", "2024-01-31", False),
        ('a\tn\nx\t"Big" 5" screen\n', '"Big" 5" screen', False),
    ],
)
def test_a_cell_is_read_rightly_or_warned_of(client, table, value, warned):
    warnings = index(client, {"t.csv": table})["warnings"]
    assert best(client, "x")["metadata"]["n"] == value
    assert any("column 'n'" in warning for warning in warnings) == warned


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


def test_gzipped_files_are_read_by_what_they_hold(client):
    files = {"NEWS.gz": b"A yak.", "t.csv.gz": CSV.encode(), "p.pdf.gz": make_pdf("A zebra.")}
    files = {path: gzip.compress(data) for path, data in files.items()}
    files |= {"cut.gz": files["p.pdf.gz"][:-20], "huge.gz": gzip.compress(b"a" * 2**20) * 65}
    cut, huge = index(client, files)["skipped"]
    assert "damaged" in cut["reason"] and "64 MiB" in huge["reason"]
    assert best(client, "yak")["id"] == "NEWS.gz"
    assert best(client, "tee")["id"] == "t.csv.gz#k2"
    assert best(client, "zebra")["page"] == 1


def test_nothing_that_a_pdf_shows_is_left_out_unsaid(client):
    files = {"form.pdf": FILLED_FORM, "mixed.pdf": make_pdf("Cover", SCAN, "", SCAN)}
    [warning] = index(client, files)["warnings"]
    assert warning.startswith("mixed.pdf") and warning.endswith("need OCR: 2, 4")
    assert best(client, "zoe")["text"] == "Name\nTown\nYour name: Zoë\nPaid in full"


TREE = ["a.md", "b.txt", "[a].md", "docs/c.md", "docs/deep/d.md", "docs/e.txt", "docs2/f.md"]


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.md", "[a].md a.md"),
        ("[a].md", "[a].md"),
        ("./docs/**/*.md", "docs/c.md docs/deep/d.md"),
        ("/workspace/doc*/?.{md,txt}", "docs/c.md docs/e.txt docs2/f.md"),
        ("docs/d*/", "docs/deep/d.md"),
        ("**/*.txt", "b.txt docs/e.txt"),
    ],
)
def test_a_glob_takes_what_a_shell_would_but_nothing_hidden_or_generated(client, glob, expected):
    unwanted = [".h.md", ".git/g.txt", "venv/pyvenv.cfg", "venv/v.txt", "docs/node_modules/n.md"]
    index(client, dict.fromkeys(TREE + unwanted, "word"), [])
    client.call("upload:shell", command="ln -s .. docs/loop")
    index(client, {}, [glob])
    assert sorted(ids(client, "word", collection="session", top_k=99)) == expected.split()


@pytest.mark.parametrize("glob", ["app/[user-id]/*.md", "**/[id]/*.md", "app/{x}/*.md"])
def test_a_glob_may_lead_through_a_folder_whose_name_looks_like_one(client, glob):
    path = glob.replace("**", "app").replace("*", "a")
    index(client, {path: "word", "app/x/a.md": "word"}, [glob])
    assert ids(client, "word", collection="session") == [path]


def test_a_glob_that_matches_nothing_says_so(client):
    skipped = index(client, {"docs/a.md": "word"}, ["*.md", "absent/*.md", "[z-a]"])["skipped"]
    causes = {"*.md": "`**/`", "absent/*.md": "No such file", "[z-a]": "malformed"}
    assert [skip["path"] for skip in skipped if causes[skip["path"]] in skip["reason"]] == [*causes]


def test_progress_only_ever_advances(client):
    index(client, {f"{n}.txt": prose("sea", 20_000) for n in range(4)}, [])
    call = client.start("rag:index", paths=["."], collection="progress")
    client.finish(call)
    events = [event["data"] for event in client.events(call)]
    done = [event["done"] for event in events]
    assert done == sorted(set(done)) and {event["total"] for event in events} == {done[-1]}


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("./a.md", "a.md"),
        ("./t.csv#k1", "t.csv#k1"),
        ("/workspace/t.csv", "t.csv#k1 t.csv#k2"),
        ("docs/deep/", "docs/deep/d.md"),
        ("docs/", "docs/c.md docs/deep/d.md docs/e.txt"),
        ("docs", "docs"),
        ("./", " ".join([*TREE, "t.csv#k1", "t.csv#k2"])),
    ],
)
def test_files_are_deleted_by_any_spelling_of_a_path_or_a_folder(client, name, gone):
    inline = [{"id": id, "text": "word"} for id in ("docs", "docs/inline")]
    index(client, dict.fromkeys(TREE, "word") | {"t.csv": CSV}, documents=inline)
    listing = {"where": {}, "top_k": 99, "collection": "session"}
    before = ids(client, "", **listing)
    result = client.call("rag:delete", ids=[name, "doc", "", "/"], collection="session")
    assert result == {"deleted": len(gone.split()), "missing": ["doc", "", "/"]}
    assert {*before} - {*ids(client, "", **listing)} == {*gone.split()}


def test_an_id_that_is_gone_never_takes_a_folder_with_it(client):
    alike = ["docs", ".", "docs/..", "/", "/tmp", "/workspace"]
    files = dict.fromkeys(["docs/a.md", "/tmp/b.md"], "word")
    index(client, files, [*files], documents=[{"id": id, "text": "word"} for id in alike])
    assert client.call("rag:delete", ids=alike, collection="session") == {"deleted": len(alike)}
    again = client.call("rag:delete", ids=alike, collection="session")
    assert again == {"deleted": 0, "missing": alike}


def test_a_file_is_read_by_any_spelling_of_its_path(client):
    index(client, {"docs/a.md": "word"})
    for path in ("./docs/a.md", "/workspace/docs/a.md"):
        assert client.call("rag:get", id=path, collection="session")["id"] == "docs/a.md"


def test_a_file_indexed_again_loses_its_old_records_unless_it_is_broken(client):
    index(client, {"t.csv": "beast\nant\nbee\ncow\n", "u.csv": "beast\ndog\n"})
    index(client, {"t.csv": "beast\nbee\n"}, ["t.csv"])
    assert sorted(ids(client, "beast", collection="session")) == ["t.csv#1", "u.csv#1"]
    assert index(client, {"t.csv": 'beast\n"eel\n'}, ["t.csv"])["documents"] == 0
    assert ids(client, "bee", collection="session") == ["t.csv#1"]
    assert client.call("rag:delete", ids=["t.csv"], collection="session") == {"deleted": 1}


@pytest.mark.parametrize(("path", "blank"), [("n.md", "\n"), ("t.csv", "beast\n")])
def test_a_file_that_was_emptied_is_found_no_more(client, path, blank):
    index(client, {path: "beast\nant\n", "other.md": "ant"})
    assert len(index(client, {path: blank}, [path])["skipped"]) == 1
    assert ids(client, "ant", collection="session") == ["other.md"]


def test_a_file_replaces_another_session_s_only_when_told_to(gateway, client, collection):
    at = {"collection": collection}
    index(client, {"n.md": "ant", "t.csv": "beast\nbee\ncow\n", "e.md": "eel"}, **at)
    client.call("rag:index", documents=[{"id": "inline.md", "text": "fox"}], **at)
    with gateway.connect() as other:
        files = {"n.md": "gnu", "t.csv": "id,beast\nx,gnu\n", "inline.md": "gnu", "e.md": ""}
        result = index(other, files | {"new.md": "gnu"}, **at)
        told = [skip["path"] for skip in result["skipped"] if "`replace: true`" in skip["reason"]]
        assert (told, result["documents"]) == (["inline.md", "n.md", "t.csv"], 1)
        assert ids(other, "gnu", **at) == ["new.md"]
        assert len(ids(other, "ant bee cow eel fox", **at)) == 5

        assert index(other, {}, replace=True, **at)["documents"] == 4
        assert ids(other, "ant bee cow eel fox", **at) == []
    for text in ("gnu", "hen"):  # the same bytes are the same file, which it may then update
        assert index(client, {"n.md": text}, ["n.md"], **at)["replaced"] == 1


def test_of_sessions_that_index_one_path_at_once_one_is_stored(gateway, collection):
    with ExitStack() as stack:
        clients = [stack.enter_context(gateway.connect()) for _ in range(3)]
        for n, client in enumerate(clients):
            index(client, {"n.md": prose(f"word{n}", 2000)}, [])
        calls = [c.start("rag:index", paths=["n.md"], collection=collection) for c in clients]
        stored = [c.finish(call)["documents"] for c, call in zip(clients, calls, strict=True)]
        assert sorted(stored) == [0, 0, 1]
        text = whole(clients[0], "n.md", collection=collection)
        assert text == prose(f"word{stored.index(1)}", 2000)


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
        assert f"Skipped {docs}/logo.png: The file is not text" in run.stderr
        assert whole(client, f"{docs}/rules.md", collection="handbook") == word
        assert ids(client, word, collection="handbook") == [f"{docs}/rules.md"]

    assert (gateway.directory / "store/handbook.lance").is_dir()
    assert collections(client)["handbook"]["read_only"]
    for name in ("handbook", "HandBook", "hand-new"):
        assert client.error("rag:index", documents=DOCUMENTS, collection=name).code == -32005
    assert client.error("rag:delete", ids=["x"], collection="handbook").code == -32005
    assert client.error("rag:delete", drop=True, collection="handbook").code == -32005


@pytest.mark.slow
def test_an_operator_removes_the_files_that_a_folder_has_lost(client, gateway, collection):
    paths = [gateway.directory / path for path in ("kb/kept.md", "kb/old/a.md", "kb2/other.md")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("word")
    towline(gateway.directory, "index", "--collection", collection, "kb*")
    shutil.rmtree(paths[1].parent)
    paths[2].unlink()
    run = towline(gateway.directory, "index", "--collection", collection, "--prune", "kb")
    assert run.returncode == 0 and f"Removed {paths[1]}" in run.stderr
    assert sorted(ids(client, "word", collection=collection)) == [str(paths[0]), str(paths[2])]


@pytest.mark.parametrize("mount", ["", "share"])
@pytest.mark.slow
def test_a_folder_that_looks_unmounted_is_not_pruned(client, gateway, collection, tmp_path, mount):
    (tmp_path / "share/deep").mkdir(parents=True)
    (tmp_path / "share/deep/a.md").write_text("word")
    command = ["index", "--collection", collection, "--prune", tmp_path]
    towline(gateway.directory, *command)
    shutil.rmtree(tmp_path / mount)
    (tmp_path / mount).mkdir()
    assert f"{tmp_path / mount} is empty" in towline(gateway.directory, *command).stderr
    assert ids(client, "word", collection=collection) == [f"{tmp_path}/share/deep/a.md"]


def test_pruning_without_a_folder_is_refused(gateway):
    run = towline(gateway.directory, "index", "--prune", "*.json")
    assert run.returncode == 1 and "--prune needs a folder" in run.stderr


def test_the_command_fails_for_a_path_that_is_not_there(gateway):
    run = towline(gateway.directory, "index", "config.json", "absent.md")
    assert run.returncode == 1 and "absent.md: No such file" in run.stderr
    assert towline(gateway.directory, "index", "--collection", "../x", ".").returncode == 2
