"""Retrieval through the socket, beside bare LanceDB with the same model.

Ranking, latency and throughput use 1,500 functions of Python's standard library, each the answer
to its docstring's summary. The bare side embeds the query with ONNX Runtime, then makes one
async hybrid call, with LanceDB's defaults, on a table of the same texts and vectors.

Embedding 100,000 chunks would take many minutes, so the large collection is made
from the small one. Each vector is a real one moved by the differences of two more pairs, and
each text is lines drawn from those functions. The rows are written and indexed by the engine's
own code. Queries are real ones, embedded by the gateway.
"""

import asyncio
import math
import random
import threading
import time
from contextlib import ExitStack, closing

import anyio
import lancedb
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from lancedb.index import FTS
from tokenizers import Tokenizer, Truncation

from sandbox.server.backends.resources.rag.engine.storage import layout, metadata
from sandbox.server.backends.resources.rag.engine.storage.collection import Collection
from sandbox.server.backends.resources.rag.engine.storage.snapshot import new_copy_cache
from sandbox.server.backends.resources.rag.settings import EmbedderSettings
from tests.benchmarks.measure import Session, p50, p99, timings
from tests.harness import run_gateway
from tests.sandbox.rag.corpus import labelled

EMBEDDER = EmbedderSettings()
QUERIES = 300
SESSIONS = 32
LARGE = 100_000


class Bare:
    def __init__(self, loop, file=EMBEDDER.onnx_file):
        tokenizer = Tokenizer.from_file(hf_hub_download(EMBEDDER.model, "tokenizer.json"))
        tokenizer.padding = None  # the file asks for 128 tokens always, which would be unfair
        tokenizer.truncation = Truncation(max_length=512)  # nor should it stop at 128
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # leave LanceDB the cores
        model = hf_hub_download(EMBEDDER.model, file)
        self._model = onnxruntime.InferenceSession(model, options)
        self._run = loop.run_until_complete

    def load(self, directory, rows):
        db = self._run(lancedb.connect_async(directory))
        self._table = self._run(db.create_table("bare", rows))
        self._run(self._table.create_index("text", config=FTS()))

    def embed(self, text):
        ids = np.array([self._tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        vector = self._model.run(None, feed)[0][0].mean(axis=0)
        return vector / np.linalg.norm(vector)

    def search(self, text):
        query = self._table.query().nearest_to(self.embed(text))
        query = query.nearest_to_text(text.replace('"', "")).limit(10)
        return self._run(query.to_arrow())["id"].to_pylist()


def run(report, directory):
    corpus = labelled(1500)
    queries = [query for _, _, query in corpus[:QUERIES]]
    store = directory / "store"
    config = {"resources": {"bash": {}, "rag": {"config": {"path": str(store)}}}}
    with (
        run_gateway(directory, config) as gateway,
        Session(gateway) as session,
        closing(asyncio.new_event_loop()) as loop,
    ):

        def search(query, **params):
            found = session.call("rag:search", query=query, top_k=10, **params)
            return [passage["id"] for passage in found["results"]]

        index_beside_a_shell(report, gateway, session, corpus)
        table = lancedb.connect(store).open_table("default")
        rows = table.to_arrow().select(["id", "text", "vector"])
        bare = Bare(loop)
        bare.load(directory / "bare", rows)

        bare_ranks, bare_times = measure(bare.search, queries)
        ranks, times = measure(search, queries)
        baseline = ndcg(bare_ranks, corpus)
        report("bare hybrid search, nDCG@10", baseline, "")
        report("rag:search, nDCG@10", ndcg(ranks, corpus), "", at_least=baseline)
        report("bare hybrid search, p50", p50(bare_times), "ms")
        report("rag:search, p50", p50(times), "ms", at_most=p50(bare_times))
        one_loop = 1000 * len(queries) / sum(bare_times)
        report("bare hybrid search, one loop", one_loop, "a second")
        rate = throughput(gateway, queries * 4)
        report(f"rag:search, {SESSIONS} sessions", rate, "a second", at_least=2 * one_loop)

        vectors = anyio.run(make_large, store, table.schema, rows)
        queries = queries[:100]
        for mode in ("hybrid", "keyword", "vector"):
            ranks, times = measure(lambda q, m=mode: search(q, collection="large", mode=m), queries)
            target = None if mode == "hybrid" else 25
            report(f"{mode} search of {LARGE:,} chunks, p50", p50(times), "ms", at_most=target)
        exact = np.argsort(np.array([bare.embed(query) for query in queries]) @ -vectors.T)[:, :10]
        hits = [len({*map(int, found)} & {*best}) for found, best in zip(ranks, exact, strict=True)]
        report("  its recall@10 against exact search", np.mean(hits) / 10, "", at_least=0.95)
        narrow = {"collection": "large", "where": {"n": {"$lt": 1000}}}
        _, times = measure(lambda query: search(query, **narrow), queries[:20])
        report("hybrid search of those, with a range filter, p50", p50(times), "ms")
        one = {"collection": "large", "documents": [{"id": "7", "text": "Something new."}]}
        times = timings(lambda: session.call("rag:index", **one), 10)
        report("replacing one of those, p50", p50(times), "ms")


def measure(search, queries):
    for query in queries[:10]:
        search(query)
    ranks, left = [], iter(queries)
    return ranks, timings(lambda: ranks.append(search(next(left))), len(queries), warmup=0)


def ndcg(ranks, corpus):
    """Each query has one right answer, so the ideal gain is 1."""
    pairs = zip(ranks, corpus, strict=False)
    return sum(1 / math.log2(ids.index(id) + 2) for ids, (id, _, _) in pairs if id in ids) / len(
        ranks
    )


def index_beside_a_shell(report, gateway, session, corpus):
    documents = [{"id": id, "text": text} for id, text, _ in corpus]
    with Session(gateway) as neighbour:
        neighbour.call("bash:run", command="true")
        indexing = threading.Thread(target=lambda: session.call("rag:index", documents=documents))
        began, echoes = time.perf_counter(), []
        indexing.start()
        while indexing.is_alive():
            echoes += timings(lambda: neighbour.call("bash:run", command="echo hi"), 1, warmup=0)
            indexing.join(0.01)
    report("rag:index", len(corpus) / (time.perf_counter() - began), "chunks/s")
    report("a neighbour's `echo hi` meanwhile, p99", p99(echoes), "ms", at_most=10)


def throughput(gateway, queries):
    """Each session has one query under way at all times."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(Session(gateway)) for _ in range(SESSIONS)]
        began, pending = time.perf_counter(), {}
        for number, query in enumerate(queries):
            session = sessions[number % SESSIONS]
            if session in pending:
                session.finish(pending[session])
            pending[session] = session.start("rag:search", query=query, top_k=10)
        for session, call in pending.items():
            session.finish(call)
        return len(queries) / (time.perf_counter() - began)


async def make_large(store, schema, small):
    real = np.stack(small["vector"].to_numpy(zero_copy_only=False))
    picks = np.random.default_rng(0).integers(len(real), size=(5, LARGE))
    vectors = real[picks[0]]
    for towards, away in (picks[1:3], picks[3:]):
        vectors += 0.4 * (real[towards] - real[away])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    lines = [line.strip() for text in small["text"].to_pylist() for line in text.splitlines()]
    draw = random.Random(0).choices
    texts = ("\n".join(draw(lines, k=20)) for _ in range(LARGE))
    documents = [
        layout.ChunkedDocument(
            str(n), None, text, metadata.encode({"n": n}), [layout.Chunk(0, len(text), text)]
        )
        for n, text in enumerate(texts)
    ]
    db = await lancedb.connect_async(store)
    collection = await Collection.open(
        db, await db.create_table("large", schema=schema), new_copy_cache()
    )
    await collection.table.add(layout.rows(schema, documents, vectors))
    collection.maintenance.changed(LARGE)
    await collection.maintenance.flush(fully=True)
    return vectors
