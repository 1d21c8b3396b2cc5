"""Properties of chunking, record parsing and batching."""

import csv
import io
import json
from unittest.mock import AsyncMock

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.content.documents import outline
from sandbox.server.backends.resources.rag.engine.batcher import Batcher
from sandbox.server.backends.resources.rag.engine.ingest import chunking
from sandbox.server.backends.resources.rag.engine.ingest.records import read_csv, read_json_lines
from sandbox.server.backends.resources.rag.engine.search.searcher import Searcher
from sandbox.server.backends.resources.rag.engine.search.wording import rescore
from sandbox.server.backends.resources.rag.engine.storage import layout, metadata
from schemas.errors import ToolError

quick = settings(max_examples=150, derandomize=True, deadline=None)
marks = ["\n# A\n", "\n## B\n", "\n---\n", "```\n", "\nclass A:\n", "  def b():\n", "| a |\n"]
pieces = st.sampled_from(
    ["word ", "End. ", "\n", "\n\n", "\f", "東京", "👩‍👩‍👧", "é", "x" * 90, " " * 450, *marks]
)
texts = st.lists(pieces | st.text(max_size=5), max_size=120).map("".join)


def lines(text):
    return io.StringIO(text).readlines()


@quick
@given(texts, st.sampled_from([None, "page", "slide"]), st.booleans())
def test_chunks_put_together_are_the_text(text, unit, is_code):
    headings = outline.of_code(text, 100) if is_code else outline.of_markdown(text)
    structure = chunking.Structure(["name"], headings, unit, layout.Place(line=1))
    found = chunking.chunks_of(text, structure, 100, lambda: None)
    if not text.strip():
        assert found == []
        return
    assert all(chunk.place.line == 1 + text.count("\n", 0, chunk.start) for chunk in found)
    chunks = [(chunk.start, text[chunk.start : chunk.stop]) for chunk in found]
    assert chunks[0][0] == 0
    assert layout.join(chunks) == text
    assert all(0 < len(chunk.strip().encode()) <= 100 for _, chunk in chunks)


def test_chunks_end_at_sentences():
    text = " ".join(f"This is sentence number {n}." for n in range(500))
    chunks = [text[start:end].strip() for start, end in chunking.split(text, 300)]
    assert all(chunk.startswith("This") and chunk.endswith(".") for chunk in chunks)
    assert min(map(len, chunks[:-1])) > 200


numbers = st.integers(-(2**80), 2**80) | st.floats(allow_nan=False, allow_infinity=False)
near = st.integers(-3000, 3000).map(lambda n: 2**62 + n)


@quick
@given(st.tuples(numbers, numbers) | st.tuples(near, near) | st.tuples(*[st.text(max_size=16)] * 2))
def test_tags_sort_as_their_values_do(pair):
    a, b = pair
    [tag_a], [tag_b] = (metadata.encode({"key": value}).tags for value in pair)
    assert (tag_a < tag_b, tag_a == tag_b) == (a < b, a == b)


cells = st.text(" ,;\t|\"'\nab1é", min_size=1, max_size=8).map(str.strip).filter(bool)


@quick
@given(st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_csv_is_read_back_whatever_its_separator(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([("a", "b", "c"), *rows])
    records = [dict(zip("abc", row, strict=True)) for row in rows]
    table = read_csv(lines(file.getvalue()))
    assert ([record for _, record in table], table.notes) == (records, "")
    assert table.delimiter == delimiter


SALES = [{"Region": "North", "Sales Q1": "1", "Sales Q2": "2"}]
ENTRY = [{"Date": "2024-03-01", "Text": "Rent", "Amount": "900"}]


@pytest.mark.parametrize(
    ("text", "notes", "records"),
    [
        ("Account;1001\nPeriod;March\n\nDate;Text;Amount\n2024-03-01;Rent;900", 2, ENTRY),
        ("Account;1001;\nPeriod;March;\n;;\nDate;Text;Amount\n2024-03-01;Rent;900", 2, ENTRY),
        ("Account;1001\nPeriod;March\nDate;Text;Amount\n2024-03-01;Rent;900", 2, ENTRY),
        ("Region,Sales,\n,Q1,Q2\nNorth,1,2", 0, SALES),
        (",Sales,Sales\nRegion,Q1,Q2\nNorth,1,2", 0, SALES),
        ("Report\n\n,Sales,\nRegion,Q1,Q2\nNorth,1,2", 1, SALES),
        ("Who,Sales,\n,2023,2024\nA,1,2", 0, [{"Who": "A", "Sales 2023": "1", "Sales 2024": "2"}]),
        ("Who,Mass\n,kg\nA,1", 0, [{"Who": "A", "Mass kg": "1"}]),
        # These have one row of names, although they have some marks of two.
        ("a,b\nx,n/a\ny,1", 0, [{"a": "x", "b": "n/a"}, {"a": "y", "b": "1"}]),
        ("a,b\n,x\ny,z", 0, [{"b": "x"}, {"a": "y", "b": "z"}]),
        (",a\nx,y\nz,w", 0, [{"column 1": "x", "a": "y"}, {"column 1": "z", "a": "w"}]),
    ],
)
def test_a_header_is_found_below_notes_and_in_two_rows(text, notes, records):
    table = read_csv(lines(text))
    assert ([record for _, record in table], len(table.notes.splitlines())) == (records, notes)


def test_a_second_table_is_warned_of():
    table = read_csv(lines("City,Fee\nOslo,12\n\nLine,Stops\nRed,9"))
    assert len(list(table)) == 3 and "row 4 may begin another table" in table.warnings[0]


@quick
@given(st.text(' ,;\t"\n\0a{}[]:1sep=', max_size=60))
def test_any_text_is_read_or_refused_in_words(text):
    for read in (read_csv, read_json_lines):
        try:
            assert all(isinstance(record, dict) for _, record in read(lines(text)))
        except ToolError as error:
            assert "line" in str(error)


def test_only_a_newline_ends_a_json_line():
    record = {"text": "one\u2028two\x85three"}
    line = json.dumps(record, ensure_ascii=False)
    assert list(read_json_lines(lines(line + "\n\n"))) == [(1, record)]


@pytest.mark.anyio
async def test_callers_that_arrive_during_a_batch_share_the_next_even_if_one_is_cancelled():
    batches, release = [], anyio.Event()

    async def double(items):
        batches.append(items)
        await release.wait()
        return [2 * item for item in items]

    batcher = Batcher(double)
    async with anyio.create_task_group() as tasks:
        calls = []
        for items in ([1], [2], [3, 4], [5]):
            calls.append(tasks.create_task(batcher(items)))
            await anyio.wait_all_tasks_blocked()
        assert batches == [[1]]  # the first didn't wait for company
        calls[1].cancel()
        release.set()
    assert batches == [[1], [2, 3, 4, 5]]
    assert [calls[n].return_value for n in (0, 2, 3)] == [[2], [6, 8], [10]]


@pytest.mark.anyio
async def test_one_caller_s_bad_item_neither_fails_nor_reaches_the_others_in_its_batch():
    release = anyio.Event()

    async def parse(items):
        await release.wait()
        return [int(item) for item in items]

    async def call(item):
        try:
            return await batcher([item])
        except ValueError as error:
            return str(error)

    batcher = Batcher(parse)
    async with anyio.create_task_group() as tasks:
        calls = [tasks.create_task(call(item)) for item in ("1", "2", "secret", "3")]
        await anyio.wait_all_tasks_blocked()
        release.set()
    assert [calls[n].return_value for n in (0, 1, 3)] == [[1], [2], [3]]
    assert "secret" in calls[2].return_value


@pytest.mark.anyio
async def test_a_batch_of_searches_takes_one_place_in_the_reranker_s_line():
    line, release = [], anyio.Event()

    async def reranker(pairs):
        line.append(pairs[0][0])
        await release.wait()
        return np.ones(len(pairs))

    snapshot = AsyncMock()
    snapshot.matching.return_value = {7: 1.0}
    snapshot.rows.return_value = [layout.Row("id", 0, 0, None, "text", "{}")]
    async with anyio.create_task_group() as tasks:
        for queries in ["many"] * 20, ["one"]:
            searcher = Searcher(snapshot, 5, "", None, False, True, None, reranker)
            tasks.start_soon(searcher.many, queries)
            await anyio.wait_all_tasks_blocked()
        first = list(line)
        release.set()
    assert (first, len(line)) == (["many", "one"], 21)


def chunk(text, *headings, id="id"):
    return layout.Row(id, 0, 0, None, text, "{}", json.dumps({"headings": headings}))


@pytest.mark.parametrize(
    ("query", "worse", "better"),
    [
        ("tide tables", chunk("tide, tide, tide"), chunk("Tables of the TIDE")),
        ("gate 11", chunk("gate 110"), chunk("11, a gate")),
        ("gate 11", chunk("gate 110"), chunk("“11”\xa0gate")),
        ("high water", chunk("water is high"), chunk("is high\n  water")),
        ("moorings", chunk("Fees: mooring", "Fees"), chunk("Mooring: fees", "Mooring")),
        ("moorings", chunk("Fees"), chunk("Fees", id="docs/mooring.md")),
        ("berth fees", chunk("Berth 7 is closed"), chunk("Fees for berthing")),
        ("cafe creme", chunk("cafe noir"), chunk("Café crème")),
        ("Straße", chunk("Weg"), chunk("STRASSE")),
        ("東京 天気", chunk("タグ: 東京"), chunk("明日の東京の天気は晴れです。")),
        ("서울 날씨", chunk("태그: 서울"), chunk("서울의 날씨는 맑습니다")),
        ("पानी", chunk("पुनः"), chunk("यह पानी।")),
    ],
)
def test_wording_decides_between_chunks_of_about_the_same_score(query, worse, better):
    assert [row for row, _ in rescore(query, [(worse, 0.6), (better, 0.55)])] == [better, worse]


def test_a_row_s_number_is_not_one_of_its_words():
    for id in ("orders.csv#17", "17"):
        ranked = [(chunk("order 71"), 0.6), (chunk("order 18", id=id), 0.59)]
        assert rescore("17", ranked) == ranked


def test_rescoring_moves_only_the_best_chunks_and_keeps_the_scores():
    ranked = [(chunk(f"gate {n}"), 1 - n / 100) for n in range(30)]
    rows, scores = zip(*rescore("gate 9", ranked), strict=True)
    assert [row.text for row in rows[:2]] == ["gate 9", "gate 0"]
    assert list(scores) == [score for _, score in ranked]
    for query in ("gate 10", "?!", "gate 9 " + "and so on " * 100):
        assert rescore(query, ranked) == ranked
