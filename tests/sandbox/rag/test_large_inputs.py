"""Large inputs are indexed in bounded memory, and a cancel stops the work."""

import time
from pathlib import Path

import psutil
import pytest

from tests.harness import run_gateway, wait_for
from tests.sandbox.documents.samples import make_docx, make_pdf
from tests.sandbox.rag.helpers import collections, engine, ids, prose, serving
from tests.sandbox.rag.test_files import index

MIB = 2**20


def rows(count, template):
    """A command that prints `template` with each number up to `count`."""
    return f"seq {count} | sed 's/.*/{template}/'"


JSON_LINES = rows(300_000, '{"id": &, "name": "product &", "tags": ["a", "b", "c", "d", "e"]}')
MAKE_FILES = {
    "csv": f"(echo id,name,price,city; {rows(900_000, 'k&,product number &,12.5,Oslo')}) > f.csv",
    "gzipped json lines": f"{JSON_LINES} | gzip -1 > f.jsonl.gz",
    "many files": f"{JSON_LINES} | split -l 150 --additional-suffix .jsonl",
}


@pytest.fixture(scope="module")
def config():
    config = serving(embedder=None)
    config["resources"]["upload"] = {"backend_class": "tests.sandbox.rag.upload.Upload"}
    return config


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def is_idle(process):
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    return sum(process.cpu_times()[:2]) - before < 0.03


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", [*MAKE_FILES, "inline documents"])
@pytest.mark.slow
def test_indexing_takes_bounded_memory_and_stops_when_cancelled(config, tmp_path, kind):
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        client.call("rag:index", documents=[{"id": "1", "text": "Warm."}], collection="other")
        if kind in MAKE_FILES:
            client.call("upload:shell", command=MAKE_FILES[kind])
            params = {"paths": ["."]}
        else:  # each of which gets its own copy of the metadata
            documents = [{"id": str(n), "text": "product"} for n in range(40_000)]
            params = {"documents": documents, "metadata": {"tags": list(range(200))}}
        worker = engine(gateway)
        before = peak_memory(worker), peak_memory(gateway.process)

        call = client.start("rag:index", **params)
        while not client.next_event(call, timeout=200)["data"]["done"]:
            pass
        client.call("call:cancel", id=call)
        assert client.failure(call).code == -32800

        wait_for(lambda: is_idle(worker))
        assert 0 < collections(client)["default"]["documents"] < 20_000
        assert len(ids(client, "product")) == 5
        assert peak_memory(worker) - before[0] < 300 * MIB
        assert peak_memory(gateway.process) - before[1] < 30 * MIB


@pytest.mark.parametrize("kind", ["csv", "empty gzip members"])
@pytest.mark.slow
def test_a_cancel_stops_the_reading_before_anything_is_stored(gateway, client, collection, kind):
    if kind == "csv":
        worker, command = engine(gateway), MAKE_FILES["csv"]
    else:
        worker = psutil.Process(gateway.process.pid)
        command = "gzip < /dev/null > f; for n in {1..21}; do cat f f > g; mv g f; done"
    client.call("upload:shell", command=command)
    wait_for(lambda: is_idle(worker))
    start = worker.cpu_times().user
    call = client.start("rag:index", paths=["."], collection=collection)
    wait_for(lambda: worker.cpu_times().user > start + 1)
    cancelled = worker.cpu_times().user
    client.call("call:cancel", id=call)
    assert client.failure(call).code == -32800
    wait_for(lambda: is_idle(worker))
    assert worker.cpu_times().user - cancelled < 1  # seconds of CPU, whatever the machine's load
    assert collection not in collections(client)


def test_a_file_of_many_commits_is_checked_whole_and_replaced_whole(client, collection):
    def table(count, last=""):
        return {"t.csv": "id,n\n" + "".join(f"k{n},{n}\n" for n in range(count)) + last}

    at = {"collection": collection}
    assert index(client, table(5000), **at)["documents"] == 5000
    assert "line 4502" in index(client, table(4500, "a,b,c\n"), **at)["skipped"][0]["reason"]
    assert collections(client)[collection]["documents"] == 5000
    # The last row alone makes the ids ambiguous, and the column one of codes.
    assert index(client, table(4500, "k0,007\n"), **at)["documents"] == 4501
    assert collections(client)[collection]["documents"] == 4501
    assert ids(client, "", where={"n": "7"}, **at) == ["t.csv#8"]


def test_input_that_would_swell_in_memory_is_refused_by_its_cause(client, collection):
    files = {
        "wide.jsonl": "[" + "{}," * 600_000 + "{}]",
        "wide.csv": "a,b\n1,2\n" + '"\n",' * 1_100_000,
        "deep.jsonl": '{"text": "Fine."}\n' + '{"a":' * 10 + "1" + "}" * 10,
    }
    result = index(client, files, collection=collection)
    reasons = {skipped["path"]: skipped["reason"] for skipped in result["skipped"]}
    assert "1,000,000 values" in reasons["wide.jsonl"] and "1,000,000 values" in reasons["wide.csv"]
    assert "nests" in reasons["deep.jsonl"] and result["documents"] == 0

    document = {"id": "d", "text": prose("walrus", 100_000), "metadata": {"n": [0] * 2500}}
    failure = client.error("rag:index", documents=[document], collection=collection)
    assert failure.code == -32004 and "with each chunk" in failure.message


def test_blank_records_are_counted_when_they_are_too_many_to_name(client, collection):
    result = index(client, {"b.jsonl": '""\n' * 5000 + '"word"'}, collection=collection)
    assert result["documents"] == 1 and "5,000 records held no text" in result["warnings"][0]


def test_the_engine_loads_no_parser_of_documents(gateway, client):
    files = {"a.pdf": make_pdf("A dolphin."), "b.html": "<p>A cheetah.", "c.docx": make_docx()}
    assert index(client, files)["documents"] == 3
    libraries = Path(f"/proc/{engine(gateway).pid}/maps").read_text()
    assert "lancedb" in libraries
    parsers = "pdfium", "selectolax", "html_to_markdown", "anydoc", "calamine"
    assert not any(parser in libraries for parser in parsers)
