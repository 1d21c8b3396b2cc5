"""Documents for tests."""

import base64
import datetime
import io
import json
import random
from email.message import EmailMessage

import docx
import openpyxl
import pptx
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from fpdf import FPDF
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from sandbox.content.documents import HEAD_BYTES, Options, format_of, read_document

SCAN = object()  # stands for a page that is only a picture

MERGED_ROWS = [["City", "Time", "Fee"], ["Oslo", "", "12"], ["", "Night", "6"], ["Bergen", "", ""]]
#: A value, its number format, and how it is read.
FORMATS = [
    (0.15, "0%", "15%"),
    (0.15678, "0.0%", "15.7% (=0.15678)"),
    (1234.567, '"$"#,##0.00', "$1,234.57 (=1234.567)"),
    (-1234.5, "#,##0.00 [$€-407];[Red]-#,##0.00 [$€-407]", "-1,234.50 €"),
    (-12, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$(12.00)"),
    (7, "000", "007"),
    (1234567, "#,##0", "1,234,567"),
    (1500000, '0.0,,"M"', "1.5M (=1500000)"),
    (12, '0 "<kg>"', "12 <kg>"),
    (1.5, "# ?/?", "1 1/2 (=1.5)"),
    (12345.678, "0.00E+00", "1.23E+04 (=12345.678)"),
    (5, ";;;", "5"),
    (1 / 3, "General", "0.333333333333333"),
    ("n/a", "0%", "n/a"),
    (datetime.date(2024, 1, 2), "dd/mm/yyyy", "2024-01-02"),
    (datetime.date(2024, 1, 2), "d-mmm", "2024-01-02"),
    (datetime.time(20, 30), "h:mm AM/PM", "20:30:00"),
    (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05:00"),
]

# Two labels, and a field beside the first that someone has filled in. PDFium rebuilds the xref.
FILLED_FORM = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[6 0 R 7 0 R]>>>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R
/Resources<</Font<</F 5 0 R>>>>/Annots[6 0 R 7 0 R 8 0 R]>>endobj
4 0 obj<</Length 49>>stream
BT/F 12 Tf 50 700 Td(Name)Tj 0 -30 Td(Town)Tj ET
endstream endobj
5 0 obj<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>endobj
6 0 obj<</Subtype/Widget/FT/Tx/T(f1)/TU(Your name)/V(Zo\\353)/Rect[100 695 300 715]>>endobj
7 0 obj<</Subtype/Widget/FT/Tx/T(f2)/Rect[100 665 300 685]>>endobj
8 0 obj<</Subtype/FreeText/Contents(Paid in full)/Rect[100 600 300 620]>>endobj
trailer<</Root 1 0 R>>
%%EOF"""


def make_pdf(*pages, title="", password=None, typed_on_scans="") -> bytes:
    pdf = FPDF()
    pdf.set_title(title)
    if password is not None:
        pdf.set_encryption(owner_password="owner", user_password=password)
    pdf.set_font("Helvetica")
    for text in pages:
        pdf.add_page()
        if text is SCAN:
            pdf.image(Image.new("L", (80, 100), 200), w=190)
            if typed_on_scans:
                pdf.free_text_annotation(typed_on_scans, x=20, y=20)
        else:
            pdf.multi_cell(0, text=text)
    return bytes(pdf.output())


async def read(data, name="", for_search=False):
    format = format_of(data[:HEAD_BYTES], name, for_search=for_search)
    return await read_document(data, format, Options(for_search=for_search, pictures=True))


def saved(document) -> bytes:
    document.save(file := io.BytesIO())
    return file.getvalue()


def make_docx(times=1) -> bytes:
    document = docx.Document()
    document.core_properties.title = "Travel"
    for _ in range(times):
        for city, price in ("Oslo", 12), ("Madrid", 7):
            document.add_heading(city, 1)
            document.add_heading("Parking", 2)
            paragraph = document.add_paragraph(f"It costs {price} euros for 10")
            paragraph.add_run("3").font.superscript = True
            paragraph.add_run(" seconds at the café.")
        for step in "Pay", "Leave":
            document.add_paragraph(step, style="List Number")
        _fill(document.add_table(2, 2), [["Zone", "Fee"], ["A|B", "4"]])
    return saved(document)


def make_marked_docx() -> bytes:
    """Text that is deleted, or hidden in each of Word's ways, and a table with merged cells."""
    document = docx.Document()
    note = document.styles.add_style("Note", WD_STYLE_TYPE.PARAGRAPH)
    document.styles.add_style("Small note", WD_STYLE_TYPE.PARAGRAPH).base_style = note
    key = document.styles.add_style("Key", WD_STYLE_TYPE.CHARACTER)
    note.font.hidden = key.font.hidden = True
    paragraph = document.add_paragraph("It costs ")
    paragraph.add_run("{café}\t9, no, ").font.hidden = True
    deleted = '<w:del %s w:id="1" w:author="A"><w:r><w:delText>8</w:delText></w:r></w:del>'
    paragraph._p.append(parse_xml(deleted % nsdecls("w")))
    paragraph.add_run("12 euros")
    paragraph.add_run(" and a tip", "Key")
    document.add_paragraph("Ask for more.", "Small note")
    document.add_paragraph("Never ", "Note").add_run("Pay here.").font.hidden = False
    _fill(table := document.add_table(4, 3), MERGED_ROWS)
    table.cell(1, 0).merge(table.cell(2, 0))
    table.cell(2, 2).merge(table.cell(3, 2))
    return saved(document)


def make_merged_pptx() -> bytes:
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[6])
    _fill(table := slide.shapes.add_table(4, 3, 0, 0, 4_000_000, 2_000_000).table, MERGED_ROWS)
    table.cell(1, 0).merge(table.cell(2, 0))
    table.cell(2, 2).merge(table.cell(3, 2))
    return saved(deck)


def make_pptx(times=1) -> bytes:
    deck = pptx.Presentation()
    deck.core_properties.title = "Travel"
    for _ in range(times):
        first = deck.slides.add_slide(deck.slide_layouts[1])
        first.shapes.title.text, first.placeholders[1].text = "Oslo", "Trams\nFerries & cafés"
        first.notes_slide.notes_text_frame.text = "Mention the fjord."
        _, table, chart = (deck.slides.add_slide(deck.slide_layouts[6]) for _ in range(3))
        frame = 0, 0, 4_000_000, 2_000_000
        _fill(table.shapes.add_table(2, 2, *frame).table, [["Zone", "Fee"], ["Harbour", "4"]])
        data = CategoryChartData()
        data.categories = "May", "June"
        data.add_series("Visitors", (30, 45))
        chart.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, *frame, data).chart.has_title = False
    return saved(deck)


def _fill(table, rows):
    for y, row in enumerate(rows):
        for x, text in enumerate(row):
            table.cell(y, x).text = text


def make_xlsx(**sheets) -> bytes:
    sheets = sheets or {
        "Fees": [
            ["Parking in 2024"],
            [],
            ["City", "Fee", "Since", "Code"],
            ["Oslo", 12, datetime.date(2024, 1, 31), "007"],
            ["São\nPaulo", 0.1 + 0.2, datetime.datetime(2024, 2, 1, 8, 30), "012"],
        ],
        "Empty": [],
        "Notes": [["Ask the warden."]],
    }
    book = openpyxl.Workbook()
    book.properties.title = "Travel"
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return saved(book)


def make_formatted_xlsx() -> bytes:
    """`FORMATS` from C2 down, on a hidden sheet with a hidden row."""
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Formats")
    sheet.sheet_state, sheet.row_dimensions[3].hidden = "hidden", True
    for row, (value, format, _) in enumerate(FORMATS, 2):
        sheet.cell(row, 3, value).number_format = format
    return saved(book)


def make_png(side=170) -> bytes:
    """Noise, of 90 kB at the default size."""
    picture = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def make_notebook(times=1, picture=None) -> bytes:
    plot = {"image/png": base64.b64encode(picture or make_png()).decode(), "text/plain": "<Figure>"}
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": ["1%\r100%\n", "\x1b[1mdone\x1b[0m\n"]},
        {"output_type": "display_data", "data": plot},
        {"output_type": "error", "ename": "KeyError", "evalue": "'ebb'", "traceback": []},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Tides\n", "Measured hourly."]},
        {"cell_type": "code", "source": "# draw it\nplot(levels)", "outputs": outputs},
    ]
    metadata = {"language_info": {"name": "python"}}
    return json.dumps({"cells": cells * times, "metadata": metadata, "nbformat": 4}).encode()


def make_mail(body="The café opens at nine.", encoding="base64", **attachments) -> bytes:
    message = EmailMessage()
    message["Subject"], message["From"] = "Öffnungszeiten", "Café <cafe@example.com>"
    message.set_content(body, cte=encoding)
    for name, data in attachments.items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return bytes(message)
