"""Other embedders, reranking, and starting without a model."""

import json
import shutil
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import lancedb
import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from sandbox.server.backends.resources.rag.settings import EmbedderSettings
from tests.harness import ROOT, run_gateway, towline, wait_for
from tests.rigs.daemon import free_port
from tests.sandbox.egress.origin import Origin
from tests.sandbox.rag import reranker
from tests.sandbox.rag.helpers import DOCUMENTS, collections, ids, serving
from tests.sandbox.rag.test_ownership import connect
from tests.sandbox.rag.test_storage import FORMAT_1

KEY = "sk-of-the-tests"
AZURE = "/openai/deployments/words?api-version=2024-10-21"


class Embeddings(BaseHTTPRequestHandler):
    """POST /v1/embeddings as OpenAI documents it. A text's vector is the sum of its words'."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.inputs += request["input"]
        if self.path == AZURE.replace("?", "/embeddings?"):
            if self.headers["api-key"] != self.server.key:
                return self.answer(401, {"error": {"message": "Access denied"}})
        elif self.path != "/v1/embeddings":
            return self.answer(404, {"error": {"message": "Resource not found"}})
        elif self.headers["Authorization"] != f"Bearer {self.server.key}":
            said = f"Incorrect API key provided: {self.headers['Authorization'][7:]}"
            return self.answer(401, {"error": {"message": said, "code": "invalid_api_key"}})
        if request["input"] == ["query: spent"]:
            said = "You exceeded your current quota, please check your plan and billing details."
            return self.answer(429, {"error": {"message": said, "code": "insufficient_quota"}})
        if request["input"] == ["query: silence"]:
            self.server.silent.add(self)
            self.rfile.read(1)  # until the gateway hangs up
            return self.server.silent.remove(self)
        self.server.batches.append(len(request["input"]))
        if len(request["input"]) > self.server.max_batch or "unacceptable" in request["input"]:
            return self.answer(400, {"error": {"message": "The input is invalid."}})
        assert request["model"] == "words"
        data = [
            {"object": "embedding", "index": index, "embedding": self.vector(text)}
            for index, text in enumerate(request["input"])
        ]
        for item in data[: self.server.without_index]:
            del item["index"]
        if not self.server.without_index:
            data.reverse()
        return self.answer(200, {"object": "list", "data": data, "model": "words"})

    def vector(self, text):
        seeds = (zlib.crc32(word.encode()) for word in text.split())
        return sum(np.random.default_rng(seed).normal(size=64) for seed in seeds).round(3).tolist()

    def answer(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Embeddings) as server:
        server.inputs, server.batches, server.key = [], [], KEY
        server.silent = set()
        server.max_batch, server.without_index = 2048, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def config(api):
    url = f"http://127.0.0.1:{api.server_port}/v1"
    embedder = {"url": url, "model": "words", "api_key": KEY, "query_prefix": "query: "}
    return serving(embedder=embedder, path="store")


def test_an_api_embeds_and_only_what_changed(api, client):
    client.call("rag:index", documents=DOCUMENTS)
    api.inputs.clear()
    client.call("rag:index", documents=[*DOCUMENTS, {"id": "new", "text": "Something new"}])
    assert ids(client, "kitten purrs", mode="vector")[0] == "cats"
    assert api.inputs == ["Something new", "query: kitten purrs"]


@pytest.mark.parametrize("count", [1, 100], ids=["the first, as Gemini", "all"])
def test_vectors_may_come_without_an_index(api, client, monkeypatch, count):
    monkeypatch.setattr(api, "without_index", count)
    client.call("rag:index", documents=DOCUMENTS, collection="session")
    for document in DOCUMENTS:
        found = ids(client, document["text"], mode="vector", collection="session")
        assert found[0] == document["id"]


def test_an_azure_deployment_and_a_service_that_takes_small_batches(api, tmp_path, monkeypatch):
    embedder = {
        "url": f"http://127.0.0.1:{api.server_port}{AZURE}",
        "model": "words",
        "api_key": KEY,
    }
    documents = [{"id": str(n), "text": f"w{n}"} for n in range(64)]
    with run_gateway(tmp_path, serving(embedder=embedder)) as gateway, gateway.connect() as client:
        refused = [{"id": "bad", "text": "unacceptable"}, *DOCUMENTS]
        assert "input is invalid" in client.error("rag:index", documents=refused).message
        monkeypatch.setattr(api, "max_batch", 10)  # as DashScope
        api.batches.clear()
        client.call("rag:index", documents=documents)
        assert api.batches == [32, 16] + [8] * 8
        assert ids(client, "w41", mode="vector")[0] == "41"


def without(tmp_path, package):
    """The environment of processes in which a package can't be imported."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"import sys; sys.modules[{package!r}] = None")
    return {"PYTHONPATH": f"{ROOT}:{tmp_path / 'site'}"}


@pytest.mark.parametrize(
    ("package", "cure"), [("onnxruntime", "set embedder to null"), ("lancedb", "Install it")]
)
@pytest.mark.slow
def test_a_missing_package_is_named_with_the_cure(tmp_path, package, cure):
    env = without(tmp_path, package)
    with run_gateway(tmp_path, serving(), env=env) as gateway, gateway.connect() as client:
        failure = client.error("rag:search", query="x")
    assert failure.code == -32003
    assert f"package {package}" in failure.message and cure in failure.message
    doctor = towline(tmp_path, "doctor", env=env)
    assert f"package {package}" in doctor.stdout and cure in doctor.stdout


@pytest.mark.parametrize("mode", ["keyword", "vector"])
@pytest.mark.slow
def test_keywords_and_an_api_work_without_onnxruntime(config, tmp_path, mode):
    config = config if mode == "vector" else serving(embedder=None)
    env = without(tmp_path, "onnxruntime")
    with run_gateway(tmp_path, config, env=env) as gateway, gateway.connect() as client:
        client.call("rag:index", documents=DOCUMENTS)
        assert ids(client, "kitten purrs", mode=mode)[0] == "cats"


def test_a_refused_key_is_explained_and_never_shown(api, gateway, client, monkeypatch):
    monkeypatch.setattr(api, "key", "another")
    failure = client.error("rag:index", documents=DOCUMENTS, collection="session")
    assert failure.code == -32003 and "embedder.api_key" in failure.message
    assert KEY not in failure.message + gateway.log


def test_a_spent_quota_is_not_taken_for_throttling(client):
    client.call("rag:index", documents=DOCUMENTS, collection="session")
    failure = client.error("rag:search", query="spent", collection="session")
    assert "quota is spent" in failure.message and "billing" in failure.message


@pytest.mark.slow
def test_an_api_that_falls_silent_fails_one_call_only(config, tmp_path):
    embedder = config["resources"]["rag"]["config"]["embedder"] | {"timeout": 3}
    with run_gateway(tmp_path, serving(embedder=embedder)) as gateway, gateway.connect() as client:
        client.call("rag:index", documents=DOCUMENTS)
        failure = client.error("rag:search", query="silence")
        assert failure.code == -32002 and "embedder.timeout" in failure.message
        assert ids(client, "kitten purrs")[0] == "cats"


def test_one_owner_s_slow_query_holds_up_no_other_owner(api, gateway, client):
    with connect(gateway, "main", owner="ann") as ann:
        for each in client, ann:
            each.call("rag:index", documents=DOCUMENTS, collection="session")
        ann.start("rag:search", query="silence", collection="session")
        wait_for(lambda: api.silent)
        assert ids(client, "kitten purrs", collection="session")[0] == "cats"
        assert api.silent  # ann's request has not timed out


def test_another_embedder_s_collection_is_refused_by_name_but_stays_readable(gateway, client):
    shutil.unpack_archive(FORMAT_1, gateway.directory / "store")
    at = {"collection": "format-1"}
    for failure in (
        client.error("rag:search", query="kitten", **at),
        client.error("rag:index", documents=DOCUMENTS, **at),
    ):
        assert "'Xenova/all-MiniLM-L6-v2'" in failure.message and "'words'" in failure.message
    assert ids(client, "kitten", mode="keyword", **at) == ["cats"]


@pytest.mark.slow
def test_a_growing_collection_gets_a_quantized_index_and_still_finds_all(gateway, client):
    at = {"collection": "large"}
    documents = [{"id": str(n), "text": f"query: w{n}", "metadata": {"n": n}} for n in range(8300)]
    client.call("rag:index", documents=documents, **at)
    table = lancedb.connect(gateway.directory / "store").open_table("large")
    assert [i.index_type for i in table.list_indices() if i.columns == ["vector"]] == ["IvfRq"]
    for n in range(0, 8300, 500):
        assert ids(client, f"w{n}", mode="vector", top_k=1, **at) == [str(n)]
    assert ids(client, "w1", mode="vector", where={"n": 7777}, **at) == ["7777"]

    client.call("rag:delete", where={"n": {"$lt": 300}}, **at)
    client.call("rag:index", documents=documents[:299], **at)  # which compacts, and rebuilds
    table.checkout_latest()
    assert [i.num_unindexed_rows for i in table.list_indices() if i.columns == ["tags"]] == [0]
    assert ids(client, "w1", where={"n": [298, 299]}, **at) == ["298"]


@pytest.mark.slow
def test_models_in_folders_and_reranking(tmp_path):
    reranker.build(tmp_path / "reranker")
    (tmp_path / "minilm/onnx").mkdir(parents=True)
    for file in ("tokenizer.json", "onnx/model.onnx"):
        (tmp_path / "minilm" / file).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))
    shutil.unpack_archive(FORMAT_1, tmp_path / "store")
    config = serving(embedder={"model": "./minilm"}, reranker={"model": "./reranker"}, path="store")
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        assert collections(client)["format-1"]["problem"] is None  # the same model, by another name
        documents = [
            {
                "id": "echo",
                "text": "How many people live in fear? Many people live in Berlin flats.",
            },
            {"id": "answer", "text": "Berlin has a population of 3.5 million inhabitants."},
        ]
        client.call("rag:index", documents=documents)
        query = "How many people live in Berlin?"
        assert ids(client, query, mode="keyword", rerank=False) == ["echo", "answer"]
        assert ids(client, query, mode="keyword") == ["answer", "echo"]

        at = {"collection": "session"}
        documents = [{"id": text, "text": text} for text in reranker.PUBLISHED_SCORES]
        client.call("rag:index", documents=documents, **at)
        found = client.call("rag:search", query=query, **at)["results"]
        scores = {passage["id"]: passage["score"] for passage in found}
        assert scores == pytest.approx(reranker.PUBLISHED_SCORES, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "said"), [("Xenova/all-MiniLM-L6-v2", "cross-encoder"), ("some/model", "403")]
)
@pytest.mark.slow
def test_a_reranker_that_is_none_or_that_the_hub_refuses_is_explained(tmp_path, model, said):
    for file in ("tokenizer.json", "onnx/model_quantized.onnx"):
        hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    config = serving(embedder=None, reranker={"model": model})
    with Origin(lambda request: request.reply(status=403)) as hub:
        env = {"HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        with run_gateway(tmp_path, config, env=env) as gateway, gateway.connect() as client:
            failure = client.error("rag:search", query="x")
    assert failure.code == -32003 and said in failure.message


@pytest.mark.slow
def test_a_first_run_with_no_network_says_the_cure_and_the_rest_works(tmp_path):
    no_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "127.0.0.1"}
    env = no_hub | {"HF_HUB_CACHE": str(tmp_path / "empty")}
    with run_gateway(tmp_path, serving(), env=env) as gateway, gateway.connect() as client:
        failure = client.error("rag:search", query="x")
        assert failure.code == -32003
        assert "needs the network" in failure.message and "embedder.model" in failure.message
        assert client.call("session:info")["id"]
        assert "Traceback" not in gateway.log

    hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    with run_gateway(tmp_path, serving(), env=no_hub) as gateway, gateway.connect() as client:
        assert client.call("rag:index", documents=DOCUMENTS)["documents"] == 4


def test_the_default_model_s_products_fit_16_bits():
    """Without VNNI, ONNX Runtime adds two products of a byte and a weight in 16 bits."""
    settings = EmbedderSettings()
    graph = onnx.load(hf_hub_download(settings.model, settings.onnx_file)).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    weights = [tensors[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"]
    largest = max(abs(onnx.numpy_helper.to_array(each).astype(int)).max() for each in weights)
    assert 2 * 255 * largest < 2**15


def test_the_gateway_imports_nothing_heavy():
    program = "import sys, sandbox.server.backends.resources.rag; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert not {"lancedb", "numpy", "onnxruntime", "pyarrow", "tokenizers"} & set(loaded)
