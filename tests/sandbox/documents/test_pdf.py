"""The reading order and the headings of PDFs."""

import random

import pytest

from tests.sandbox.documents.samples import read

LEFT = [f"the left column goes on and on in line {n}" for n in "abcdef"]
RIGHT = [f"and the right one has its own words in {n}" for n in "abcdef"]
TITLE = "A title that is long enough to reach across both of the columns below it"
MATRICES = {0: "1 0 0 1 0 0", 90: "0 1 -1 0 800 0", 180: "-1 0 0 -1 800 800", 270: "0 -1 1 0 0 800"}


def drawn(texts, rotate=0, turn=0):
    """A page with each (x, y, text) or (x, y, text, size) drawn in that order."""
    shown = (f"BT /F {(*size, 10)[0]} Tf {x} {y} Td ({text}) Tj ET" for x, y, text, *size in texts)
    content = f"{MATRICES[turn]} cm " + " ".join(shown)
    return f"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 800 800]/Rotate {rotate}/Contents 4 0 R
/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length {len(content)}>>stream\n{content}\nendstream endobj
trailer<</Root 1 0 R>>""".encode()


def column(x, lines):
    return [(x, 700 - 12 * number, line) for number, line in enumerate(lines)]


async def lines_of(*arguments):
    return (await read(drawn(*arguments), for_search=True)).text.split("\n")


@pytest.mark.parametrize("rotate", MATRICES)
@pytest.mark.parametrize("turn", MATRICES)
async def test_lines_come_in_order_however_the_page_and_its_text_are_turned(rotate, turn):
    assert await lines_of(column(50, LEFT), rotate, turn) == LEFT


@pytest.mark.parametrize("order", ["columns", "rows", "backwards", "shuffled"])
async def test_columns_are_read_one_by_one_in_whatever_order_they_were_drawn(order):
    texts = [(50, 750, TITLE), *column(50, LEFT), *column(260, RIGHT), (50, 40, "Page 1")]
    if order == "rows":
        texts.sort(key=lambda text: -text[1])
    elif order == "backwards":
        texts.reverse()
    elif order == "shuffled":
        random.Random(0).shuffle(texts)
    assert await lines_of(texts) == [TITLE, *LEFT, *RIGHT, "Page 1"]


@pytest.mark.parametrize("by_rows", [True, False])
async def test_a_table_is_read_row_by_row(by_rows):
    rows = [("City", "Fee"), ("Oslo", 12), ("Madrid", 7), ("Rome", 9), ("Bern", 8), ("Riga", 3)]
    texts = column(50, [city for city, _ in rows]) + column(200, [fee for _, fee in rows])
    texts.sort(key=lambda text: -text[1] if by_rows else 0)
    assert await lines_of(texts) == [f"{city} {fee}" for city, fee in rows]


async def test_the_parts_of_a_formula_stay_as_they_were_drawn():
    texts = [(50, 700, "total ="), (92, 713, "top"), (90, 700, "SUM"), (92, 687, "low")]
    assert " ".join(await lines_of(texts)).split() == ["total", "=", "top", "SUM", "low"]


async def test_the_lines_of_a_cell_stay_together():
    texts = [(50, 700, "Oslo"), (50, 688, "Airport"), (200, 700, "Twelve"), (200, 688, "euros")]
    texts += [(50, 670, "Madrid"), (200, 670, "Seven")]
    assert " ".join(await lines_of(texts)) == "Oslo Airport Twelve euros Madrid Seven"


async def test_without_bookmarks_large_type_makes_a_heading():
    texts = [(50, 760, "Cities", 20), (50, 730, "Oslo", 14), *column(50, LEFT)]
    document = await read(drawn(texts), for_search=True)
    found = [(each.offset, each.level, each.text) for each in document.headings]
    assert found == [(0, 1, "Cities"), (7, 2, "Oslo")]
