"""Records of sheets, and of files that were pasted or that Python wrote."""

import openpyxl
import pytest

from sandbox.server.backends.resources.rag.engine.ingest.records import (
    read_csv,
    read_json_lines,
    read_sheet,
)
from tests.sandbox.documents.samples import make_xlsx, saved
from tests.sandbox.rag import test_files
from tests.sandbox.rag.test_files import best, index

config = test_files.config


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("opening", ["```csv\n", "\n```\n", ""])
def test_a_code_fence_around_a_table_is_no_record(opening, separator):
    text = f"{opening}city,fee\nOslo,12\n```\n".replace(",", separator)
    table = read_csv(text.splitlines(keepends=True))
    assert ([record for _, record in table], table.notes) == ([{"city": "Oslo", "fee": "12"}], "")


def test_json_lines_in_a_code_fence_and_with_nan():
    lines = ["```json\n", '{"a": NaN, "b": "x \\" NaN", "c": [-Infinity]}\n', "```"]
    assert list(read_json_lines(lines)) == [(2, {"a": "NaN", "b": 'x " NaN', "c": ["-Infinity"]})]


def test_a_sheets_numbers_are_found_as_shown_and_filtered_by_value(client):
    book = openpyxl.Workbook()
    for row in ["city", "tax", "fee"], ["Oslo", 0.15, 1234.567], ["Madrid", 0.21, 7]:
        book.active.append(row)
    for _, tax, fee in book.active["A2:C3"]:
        tax.number_format, fee.number_format = "0%", '"NOK "#,##0.00'
    assert index(client, {"t.xlsx": saved(book)})["warnings"] == []
    found = best(client, "city", where={"tax": {"$lt": 0.2}})
    assert found["text"] == "city: Oslo\ntax: 15%\nfee: NOK 1,234.57 (=1234.567)"
    assert found["metadata"] == {"path": "t.xlsx", "city": "Oslo", "tax": 0.15, "fee": 1234.567}


def test_a_rows_id_is_its_value_whatever_the_format(client):
    book = openpyxl.Workbook()
    for row in ["id", "city"], [1200, "Oslo"]:
        book.active.append(row)
    book.active["A2"].number_format = "#,##0"
    index(client, {"t.xlsx": saved(book)})
    assert best(client, "Oslo")["id"] == "t.xlsx#Sheet!1200"


def test_a_cover_sheet_is_text_and_a_list_is_records():
    cover = read_sheet(["Sales in the north\n", "Exported on Monday\n"])
    assert (list(cover), cover.as_text()) == ([], "Sales in the north\nExported on Monday")
    assert list(read_sheet(["City name\n", "Oslo\n"])) == [(2, {"City name": "Oslo"})]
    assert len(list(read_sheet(["How was it?\n", *["Fine\n"] * 50]))) == 50


def test_thousands_set_apart_by_spaces_are_warned_of(client):
    sheet = make_xlsx(Fees=[["city", "fee"], ["Oslo", "1\xa0200"], ["Madrid", 7]])
    [warning] = index(client, {"t.xlsx": sheet})["warnings"]
    assert "'1 200'" in warning
