"""Records of sheets, and of files that were pasted or that Python wrote."""

import openpyxl
import pytest

from sandbox.server.backends.resources.rag.engine.ingest.records import read_csv, read_json_lines
from tests.sandbox.documents.samples import saved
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
    assert found["text"] == "city: Oslo\ntax: 15%\nfee: NOK 1,234.57"
    assert found["metadata"] == {"path": "t.xlsx", "city": "Oslo", "tax": 0.15, "fee": 1234.567}
