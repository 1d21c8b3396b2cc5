"""How often the first passage answers a question about a real mixed corpus, beside bare LanceDB.

The bare side takes each file's text from the libraries that we use, cuts it with a stock splitter
into chunks of our size, and makes LanceDB's default hybrid search with the same model.

To measure another release too, set OTHER_TOWLINE to the command that starts its `towline`.
"""

import asyncio
import base64
import os
import shlex
from contextlib import closing

import html_to_markdown
import pyarrow as pa
import pypdfium2
from semantic_text_splitter import TextSplitter

from tests.benchmarks.bench_rag import Bare
from tests.benchmarks.measure import Session
from tests.benchmarks.questions import corpus
from tests.harness import run_gateway


def run(report, directory):
    root, questions = corpus.folder(), corpus.questions("questions") + corpus.questions("sampled")
    files = {str(path.relative_to(root)): path for path in sorted(root.glob("*/*"))}
    firsts = {"bare LanceDB": ask_bare(directory / "bare", files, questions)}
    if other := os.environ.get("OTHER_TOWLINE"):
        command = shlex.split(other)
        firsts["the other release"] = ask(directory / "other", files, questions, command=command)
    label = f"right passage first, of {len(questions)} questions"
    scores = {who: accuracy(questions, found) for who, found in firsts.items()}
    for who, score in scores.items():
        report(f"{label}: {who}", score, "%")
    ours = accuracy(questions, ask(directory / "ours", files, questions))
    report(f"{label}: rag:search", ours, "%", at_least=max(scores.values()) + 10)


def accuracy(questions, firsts):
    right = [each.is_answered_by(*first) for each, first in zip(questions, firsts, strict=True)]
    return 100 * sum(right) / len(right)


def ask(directory, files, questions, **options):
    """The id and the text of each question's first passage."""
    config = {"resources": {"file": {}, "rag": {"config": {"path": str(directory / "store")}}}}
    with run_gateway(directory, config, **options) as gateway, Session(gateway) as session:
        for name, path in files.items():
            session.call(
                "file:upload", path=name, data=base64.b64encode(path.read_bytes()).decode()
            )
        assert session.call("rag:index", paths=list(files))["skipped"] == []
        found = (session.call("rag:search", query=each.text)["results"][0] for each in questions)
        return [(passage["id"], passage["text"]) for passage in found]


def ask_bare(directory, files, questions):
    splitter = TextSplitter(1200, overlap=120)
    chunks = [(name, text) for name, path in files.items() for text in splitter.chunks(read(path))]
    with closing(asyncio.new_event_loop()) as loop:
        bare, texts = Bare(loop), [text for _, text in chunks]
        vectors = pa.array(map(bare.embed, texts), pa.list_(pa.float32(), 384))
        bare.load(directory, pa.table({"id": range(len(texts)), "text": texts, "vector": vectors}))
        return [chunks[bare.search(question.text)[0]] for question in questions]


def read(path):
    if path.suffix == ".pdf":
        pages = pypdfium2.PdfDocument(path)
        return "\n\n".join(page.get_textpage().get_text_range() for page in pages)
    text = path.read_text(errors="replace")
    return html_to_markdown.convert(text).content if path.suffix == ".html" else text
