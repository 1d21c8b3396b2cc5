"""Reading each format beside markitdown, and indexing beside sentence-transformers.

Each peer runs in an environment of its own and times itself, with its imports and models loaded
and the file in memory. Our side is a whole call through the socket: `visit` from a server on
loopback, and `rag:index`. Set BENCH_QUICK=1 to see only that it all runs.
"""

import asyncio
import json
import os
import sys
from contextlib import closing

from tests.benchmarks.bench_rag import EMBEDDER, Bare
from tests.benchmarks.measure import Session, p50, timings
from tests.benchmarks.questions import corpus
from tests.harness import run_gateway
from tests.rigs import rootfs
from tests.sandbox.documents import samples
from tests.sandbox.egress.origin import Origin
from tests.sandbox.rag.corpus import labelled
from tests.sandbox.rag.helpers import prose

QUICK = bool(os.environ.get("BENCH_QUICK"))
SIZES = {"usual": 1} if QUICK else {"usual": 1, "ten times": 10}
RUNS = 1 if QUICK else 15
CHUNKS = 64 if QUICK else 1500

MARKITDOWN = """
import io, json, statistics, sys, time
from markitdown import MarkItDown, StreamInfo

converter, medians, warm = MarkItDown(), [], set()

def convert(data, suffix):
    about, began = StreamInfo(extension=suffix), time.perf_counter()
    assert converter.convert_stream(io.BytesIO(data), stream_info=about).markdown
    return 1000 * (time.perf_counter() - began)

for path in sys.argv[2:]:
    data, suffix, taken = open(path, "rb").read(), path[path.rindex(".") :], []
    if suffix not in warm:
        convert(data, suffix)
        warm.add(suffix)
    while len(taken) < int(sys.argv[1]) and sum(taken) < 2000:  # a long PDF takes it 15 s
        taken.append(convert(data, suffix))
    medians.append(statistics.median(taken))
print(json.dumps(medians))
"""

SENTENCE_TRANSFORMERS = """
import json, sys, time
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
model.max_seq_length = 512  # as ours, or it would read only the start of a long chunk
texts = json.load(open(sys.argv[1]))

def rate(texts, batch_size):
    began = time.perf_counter()
    model.encode(texts, batch_size=batch_size)
    return len(texts) / (time.perf_counter() - began)

# Its default of 32 is not the fastest on every processor. The trials also warm it up.
model.encode(texts[:32])
print(rate(texts, max((4, 8, 16, 32), key=lambda size: rate(texts[:128], size))))
"""


def environment(name, *requirements):
    """The Python of an environment with those packages, which is made once for each machine."""

    def build(link):
        folder = link.with_suffix(".venv")
        rootfs.run(sys.executable, "-m", "venv", "--without-pip", "--clear", folder)
        pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
        rootfs.run(*pip, "install", "--no-compile", *requirements)
        link.symlink_to(folder)

    return rootfs.cached(name, (sys.version, requirements), build).resolve() / "bin/python"


def documents(times):
    """A file of each format that both read, by its suffix. markitdown reads no OpenDocument."""
    rows = [[f"Harbour {n}", n, n / 7, "open", f"H{n:05}"] for n in range(1000 * times)]
    page = (corpus.folder() / "faq/pkg-basics.en.html").read_bytes()
    return {
        "pdf": samples.make_pdf(*[prose("tide", 100)] * 10 * times),
        "docx": samples.make_docx(30 * times),
        "xlsx": samples.make_xlsx(Harbours=[["Name", "Berths", "Depth", "State", "Code"], *rows]),
        "pptx": samples.make_pptx(5 * times),
        "html": page * times,
        "ipynb": samples.make_notebook(20 * times, samples.make_png(60)),
        # markitdown returns mail as it is, base64 and all.
        "eml": samples.make_mail(prose("tide", 100 * times)),
    }


def run(report, directory):
    files = {
        f"/{times}.{suffix}": (f"{suffix}, {size}, {len(data) // 1000:,} kB", data)
        for size, times in SIZES.items()
        for suffix, data in documents(times).items()
    }
    for path, (_, data) in files.items():
        (directory / path[1:]).write_bytes(data)
    python = environment("markitdown", "markitdown[docx,pdf,pptx,xlsx]==0.1.9")
    output = rootfs.run(python, "-c", MARKITDOWN, str(RUNS), *(f"{directory}{p}" for p in files))
    theirs = json.loads(output.splitlines()[-1])

    with Origin(lambda request: request.reply(files[request.path][1])) as site:
        config = {
            "box": {"network": {"mode": "allowlist", "allow": [site.authority]}},
            "resources": {"rag": {"config": {"path": str(directory / "store")}}},
            "apis": {"visit": {}},
        }
        with run_gateway(directory, config) as gateway, Session(gateway) as session:
            for (path, (label, _)), peer in zip(files.items(), theirs, strict=True):
                taken = timings(lambda p=path: session.call("visit", url=site.url + p), RUNS, 1)
                report(f"markitdown, {label}, p50", peer, "ms")
                report(f"visit, {label}, p50", p50(taken), "ms", at_most=peer / 2)
            indexing(report, directory, session)


def indexing(report, directory, session):
    """Functions of the standard library, of one chunk each. The peers embed, and store nothing.

    sentence-transformers runs 32-bit weights on PyTorch, whose matrix library is slow on some
    AMD processors. Bare ONNX Runtime shows how much of our lead is the runtime's and the weights'.
    """
    texts = [text for _, text, _ in labelled(CHUNKS)]
    (directory / "texts.json").write_text(json.dumps(texts))
    python = environment("sentence-transformers", "sentence-transformers==6.2.0", "torch==2.13.0")
    output = rootfs.run(python, "-c", SENTENCE_TRANSFORMERS, directory / "texts.json")
    peer = float(output.splitlines()[-1])
    report("sentence-transformers, at its best batch size", peer, "chunks/s")
    for weights, file in {"32-bit": "onnx/model.onnx", "our 8-bit": EMBEDDER.onnx_file}.items():
        with closing(asyncio.new_event_loop()) as loop:
            embed = Bare(loop, file).embed
            embed(texts[0])
            [taken] = timings(lambda embed=embed: list(map(embed, texts)), 1, warmup=0)
        report(f"bare ONNX Runtime, {weights} weights", 1000 * len(texts) / taken, "chunks/s")
    inline = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    [taken] = timings(lambda: session.call("rag:index", documents=inline), 1, warmup=0)
    report("rag:index", 1000 * len(texts) / taken, "chunks/s", at_least=2 * peer)
