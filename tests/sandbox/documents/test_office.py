"""Office and OpenDocument files.

Those in libreoffice/ are the samples as LibreOffice 7.4 saves them, each made by a command
such as `soffice --headless --convert-to odt --outdir libreoffice travel.docx`.
"""

import io
import re
import zipfile
from pathlib import Path

import docx
import openpyxl
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from sandbox.server.backends.resources.rag.engine.ingest.records import read_sheet
from schemas.errors import OverLimit, ToolError
from tests.sandbox.documents import samples
from tests.sandbox.documents.samples import make_docx, make_pptx, make_xlsx, read, saved

SAVED = Path(__file__).parent / "libreoffice"

TEXT = """\
# Oslo

## Parking

It costs 12 euros for 10^3^ seconds at the café.

# Madrid

## Parking

It costs 7 euros for 10^3^ seconds at the café.

1. Pay
2. Leave

| Zone | Fee |
| --- | --- |
| A\\|B | 4 |"""

SHEETS = """\
[Sheet Fees]

| Parking in 2024 | | | |
| --- | --- | --- | --- |
| City | Fee | Since | Code |
| Oslo | 12 | 2024-01-31 | 007 |
| São Paulo | 0.3 | 2024-02-01 08:30:00 | 012 |

[Sheet Notes]

| Ask the warden. |
| --- |"""

SLIDES = """\
[Slide 1]

# Oslo

Trams
Ferries & cafés

Notes: Mention the fjord.

[Slide 3]

| Zone | Fee |
| --- | --- |
| Harbour | 4 |

[Slide 4]

| | Visitors |
| --- | --- |
| May | 30 |
| June | 45 |"""


@pytest.mark.parametrize(
    ("make", "text"), [(make_docx, TEXT), (make_xlsx, SHEETS), (make_pptx, SLIDES)]
)
async def test_a_file_made_by_a_library(make, text):
    document = await read(make())
    assert (document.title, document.text, document.warnings) == ("Travel", text, ())


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        *[(suffix, TEXT) for suffix in ("docx", "odt")],
        *[(suffix, SHEETS) for suffix in ("xlsx", "ods", "xls")],
        *[(suffix, SLIDES) for suffix in ("pptx", "odp")],
    ],
    ids=lambda value: value[:4],
)
async def test_a_file_saved_by_libreoffice_reads_the_same(suffix, text):
    assert (await read((SAVED / f"travel.{suffix}").read_bytes())).text == text


@pytest.mark.parametrize("suffix", ["doc", "rtf"])
async def test_older_formats_have_the_same_words(suffix):
    text = (await read((SAVED / f"travel.{suffix}").read_bytes())).text
    assert re.findall(r"[^\W\d]+", text) == re.findall(r"[^\W\d]+", TEXT)


def library_or_libreoffice(name, made):
    return made() if name is None else (SAVED / name).read_bytes()


@pytest.mark.parametrize("name", [None, "formats.xlsx", "formats.xls", "formats.ods"])
async def test_numbers_read_as_they_are_shown(name):
    document = await read(library_or_libreoffice(name, samples.make_formatted_xlsx))
    cells = re.findall(r"^\| (?!---)(.*) \|$", document.text, re.MULTILINE)
    assert (cells, document.warnings) == ([shown for *_, shown in samples.FORMATS], ())


@pytest.mark.parametrize(
    ("value", "format", "text"),
    [
        (-12, "0.00;[Red]0.00", "12.00 (=-12)"),
        (-12, '0 "(net)";0 "(net)"', "12 (net) (=-12)"),
        (0.004, "0.00", "0.00 (=0.004)"),
        (1235000, "#,##0,", "1,235 (=1235000)"),
        (1, '"Yes";;"No"', "Yes (=1)"),
        (0.07, "0%", "7%"),
        (0.1 + 0.2, "0.00", "0.30"),
    ],
)
async def test_a_format_never_hides_the_value(value, format, text):
    book = openpyxl.Workbook()
    book.active.cell(1, 1, value).number_format = format
    assert f"| {text} |" in (await read(saved(book))).text


@pytest.mark.parametrize(
    ("epoch", "date"), [(WINDOWS_EPOCH, "2024-01-31"), (MAC_EPOCH, "2028-02-01")]
)
async def test_a_date_in_a_built_in_japanese_format(epoch, date):
    def restyle(xml):
        assert b'<xf numFmtId="9"' in xml
        return xml.replace(b'<xf numFmtId="9"', b'<xf numFmtId="31"')

    book = openpyxl.Workbook()
    book.epoch = epoch
    book.active.cell(1, 1, 45322).number_format = "0%"
    assert date in (await read(rewritten(saved(book), "xl/styles.xml", restyle))).text


async def test_formats_that_cannot_be_read_are_warned_of():
    def spoil(xml):
        return xml.replace(b'<xf numFmtId="9"', b'<xf numFmtId="nine"')

    document = await read(rewritten(samples.make_formatted_xlsx(), "xl/styles.xml", spoil))
    [warning] = document.warnings
    assert "| 0.15 |" in document.text and "number formats" in warning


@pytest.mark.parametrize("name", [None, *(f"marked.{s}" for s in ("docx", "odt", "rtf", "doc"))])
async def test_hidden_and_deleted_text_is_left_out(name):
    text = (await read(library_or_libreoffice(name, samples.make_marked_docx))).text
    assert text.startswith("It costs 12 euros\n\nPay here.\n\n|")


async def test_an_equation_stays_when_only_its_paragraphs_mark_is_hidden():
    """That is how Word puts a number on the same line."""
    hidden = "<w:pPr><w:rPr><w:vanish/><w:specVanish/></w:rPr></w:pPr>"
    equation = "<m:oMath><m:r><m:t>F=ma</m:t></m:r></m:oMath>"
    document = docx.Document()
    document.element.body.insert(0, parse_xml(f"<w:p {nsdecls('w', 'm')}>{hidden}{equation}</w:p>"))
    assert (await read(saved(document))).text == "$F=ma$"


async def test_a_hidden_run_whose_end_is_damaged_takes_no_shown_text_with_it():
    data = bytearray((SAVED / "marked.doc").read_bytes())
    data[0x4009] = 0x66  # in the page of character formats, the second run's end
    document = await read(bytes(data))
    assert "12 euros" in document.text and "Bergen" in document.text
    assert ["damaged" in warning for warning in document.warnings] == [True]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        *[(name, samples.make_marked_docx) for name in (None, "marked.docx", "marked.odt")],
        *[(name, samples.make_marked_docx) for name in ("marked.rtf", "marked.doc")],
        *[(name, samples.make_merged_pptx) for name in (None, "merged.pptx", "merged.odp")],
    ],
)
async def test_a_tables_merged_cell_is_in_each_of_its_rows(name, make):
    text = re.sub(" +", " ", (await read(library_or_libreoffice(name, make))).text)
    assert text.endswith("| Oslo | | 12 |\n| Oslo | Night | 6 |\n| Bergen | | 6 |")


async def test_formulas_that_were_never_computed_are_warned_of():
    [warning] = (await read(make_xlsx(Sums=[["a", "b"], [1, "=A2+1"]]))).warnings
    assert "never computed" in warning


def rewritten(data, name, change):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for part in old.namelist():
            new.writestr(part, change(old.read(part)) if part == name else old.read(part))
    return file.getvalue()


PARTS = [
    (make_docx, "word/document.xml", b"Oslo"),
    (make_pptx, "ppt/slides/slide1.xml", b"Oslo"),
    (make_xlsx, "xl/sharedStrings.xml", b"Oslo"),
]


@pytest.mark.parametrize(("make", "part", "word"), PARTS)
@pytest.mark.parametrize("kind", ["external", "multiplying"])
async def test_entities_bring_in_no_file_and_do_not_multiply(make, part, word, kind, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    entities = f'<!ENTITY e9 SYSTEM "{(tmp_path / "secret").as_uri()}">'
    if kind == "multiplying":
        entities = '<!ENTITY e0 "hunter2">'
        entities += "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))

    def change(xml):
        assert word in xml
        body = xml.partition(b"?>")[2] if xml.startswith(b"<?") else xml
        return f"<!DOCTYPE x [{entities}]>".encode() + body.replace(word, b"&e9;")

    try:
        outcome = (await read(rewritten(make(), part, change))).text
    except ToolError as error:
        outcome = str(error)
        assert "damaged" in outcome
    assert "hunter2" not in outcome


async def test_a_file_that_would_unpack_to_too_much_is_refused_unread():
    data = bytearray(make_docx())
    entry = data.rindex(b"PK\1\2")  # the last part's entry in the directory, which has its size
    data[entry + 24 : entry + 28] = (2**30).to_bytes(4, "little")
    with pytest.raises(OverLimit, match="512 MiB"):
        await read(bytes(data))


@pytest.mark.parametrize("make", [make_docx, make_pptx, make_xlsx])
async def test_a_file_that_was_cut_short_is_damaged(make):
    with pytest.raises(ToolError, match="damaged"):
        await read(make()[:3000])


async def test_other_archives_and_locked_files_are_named():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "text")
    with pytest.raises(ToolError, match="a zip archive"):
        await read(file.getvalue(), "a.docx")
    locked = rewritten(
        (SAVED / "travel.odt").read_bytes(),
        "META-INF/manifest.xml",
        lambda xml: xml.replace(b"/>", b"><manifest:encryption-data/></manifest:file-entry>", 1),
    )
    with pytest.raises(ToolError, match="password"):
        await read(locked)


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        ("<w:r><w:t>5</w:t><w:noBreakHyphen/><w:t>7 days</w:t></w:r>", "5-7 days"),
        (
            "<w:del><w:r><w:delText>12</w:delText></w:r></w:del>"
            "<w:ins><w:r><w:t>7 euros</w:t></w:r></w:ins>",
            "7 euros",
        ),
    ],
)
async def test_word_text_reads_as_it_is_shown(runs, text):
    document = docx.Document()
    document.element.body.insert(0, parse_xml(f"<w:p {nsdecls('w')}>{runs}</w:p>"))
    assert (await read(saved(document))).text == text


async def test_a_merged_cell_belongs_to_each_of_its_rows():
    book = openpyxl.Workbook()
    rows = [[], ["City", "Fee"], [None, "Day", "Night"], ["Oslo", 12, 6], [None, 9, 4]]
    for row in rows:
        book.active.append([None, *row])
    for cells in "B2:B3", "C2:D2", "B4:B6":
        book.active.merge_cells(cells)
    [sheet] = (await read(saved(book), for_search=True)).sheets
    assert list(read_sheet(sheet.csv.splitlines(keepends=True))) == [
        (4, {"City": "Oslo", "Fee Day": "12", "Fee Night": "6"}),
        (5, {"City": "Oslo", "Fee Day": "9", "Fee Night": "4"}),
    ]


async def test_a_merged_cell_in_an_opendocument_sheet():
    def merge(xml):
        before, _, after = xml.rpartition(b"<text:p>Oslo")
        return before[:-1] + b' table:number-rows-spanned="2"><text:p>Oslo' + after

    data = rewritten((SAVED / "travel.ods").read_bytes(), "content.xml", merge)
    assert (await read(data)).text == SHEETS.replace("São Paulo", "Oslo")


async def test_a_long_whole_number_keeps_its_digits():
    assert "| 4000123456789010 |" in (await read(make_xlsx(Ids=[[4000123456789010]]))).text


def test_a_sheet_that_begins_with_data_has_no_records():
    table = read_sheet(["Rent,1200\n", "Food,300\n"])
    assert (list(table), table.as_text()) == ([], "Rent 1200\nFood 300")
    assert list(read_sheet(["Week,1,2\n", "Food,3,4\n"])) == [
        (2, {"Week": "Food", "1": "3", "2": "4"})
    ]


async def test_a_footnote_stays_under_the_heading_of_its_paragraph():
    def annotate(xml):
        note = (
            b'<text:note text:id="n" text:note-class="footnote"><text:note-body>'
            b"<text:p>Cash only.</text:p><text:p>No coins.</text:p></text:note-body></text:note>"
        )
        return xml.replace("café.".encode(), "café.".encode() + note, 1)

    data = rewritten((SAVED / "travel.odt").read_bytes(), "content.xml", annotate)
    note = "café.[^1]\n\n[^1]: Cash only.\n\n    No coins."
    assert (await read(data)).text == TEXT.replace("café.", note, 1)


async def test_raised_text_in_an_opendocument_slide():
    def change(xml):
        end = b"</office:automatic-styles>"
        style = b'<style:style style:name="Z"><style:text-properties style:text-position="super"/>'
        xml = xml.replace(end, style + b"</style:style>" + end)
        return xml.replace(b"Trams", b'10<text:span text:style-name="Z">3</text:span>')

    data = rewritten((SAVED / "travel.odp").read_bytes(), "content.xml", change)
    assert (await read(data)).text == SLIDES.replace("Trams", "10^3^")
