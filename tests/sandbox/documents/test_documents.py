import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.content.documents import MAX_DOCUMENT_BYTES, Document, html_to_markdown
from schemas.errors import OverLimit, ToolError
from tests.sandbox.documents.samples import make_pdf, read

PAGE = """<!doctype html><title> A
 page </title><style>p {color: red}</style><script>var secret</script>
<form><h1>Tides</h1><p>High &amp; <b>low</b>, 10<sup>3</sup> times. <a href="../moon">Why</a>
<ul><li>ebb<li>flow</ul><table><tr><th>Port<th>Rise<tr><td>A|B<td>4</table>
<pre><code class="language-py">if a &lt; b:\n    pass</code></pre>
<template>unseen</template><svg><title>icon</title></svg></form>"""

MARKDOWN = """\
# Tides

High & **low**, 10^3^ times. [Why](https://sea.example/moon)

- ebb
- flow

| Port | Rise |
| --- | --- |
| A\\|B | 4 |

```py
if a < b:
    pass
```"""


async def test_a_page_keeps_its_structure_and_loses_its_machinery():
    document = await html_to_markdown(PAGE, url="https://sea.example/a/b")
    assert document == Document("A page", MARKDOWN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_page_saved_on_windows_reads_the_same(encoding):
    saved = (PAGE + "é").replace("\n", "\r\n").encode(encoding)
    assert await html_to_markdown(saved) == await html_to_markdown(PAGE + "é")


@pytest.mark.parametrize(
    ("html", "charset", "text"),
    [
        ("<meta charset=shift_jis>潮汐".encode("shift_jis"), None, "潮汐"),
        ("<meta charset=utf-8>Привет".encode("cp1251"), "windows-1251", "Привет"),
        ("“é”".encode("cp1252"), "ISO-8859-1", "“é”"),
        ("é".encode("utf-8-sig"), "ISO-8859-1", "é"),
        ("é".encode(), '">nonsense', "é"),
        ("<meta charset=shift_jis>潮汐", None, "潮汐"),
        ("<meta charset=gb2312>镕".encode("gbk"), None, "镕"),
        (b"a\xffb", "utf-8", "a\ufffdb"),
        ("Tea is £3".encode("cp1252"), None, "Tea is £3"),
        ("Le café".encode("cp1252"), None, "Le café"),
        ("Zażółć gęślą jaźń, proszę".encode("cp1250"), None, "Zażółć gęślą jaźń, proszę"),
        ("Привет, как дела".encode("cp1251"), None, "Привет, как дела"),
        (b"", None, ""),
    ],
)
async def test_charsets(html, charset, text):
    assert (await html_to_markdown(html, charset=charset)).text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_plain_text_as_people_save_it(encoding):
    saved = "Un café, s’il vous plaît.\r\n<meta charset=koi8-r>".encode(encoding)
    assert (await read(saved, "a.txt")).text == "Un café, s’il vous plaît.\n<meta charset=koi8-r>"


async def test_links_follow_the_base_and_pictures_lose_their_data():
    html = '<base href="/v2/"><a href="x">go</a> <img alt="chart" src="data:image/png;base64,AAAA">'
    document = await html_to_markdown(html, url="https://sea.example/a/b")
    assert document.text == "[go](https://sea.example/v2/x) chart"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("<td rowspan=2><b>x</b><td>1<td>2<tr><td>3<td>4", ["**x**,1,2", "**x**,3,4"]),
        ("<td>1<td rowspan=9>x<td rowspan=0>y<tr><td>2<tr>", ["1,x,y", "2,x,y", ",x,y"]),
        ("<td rowspan=2 colspan=2>x<td>1<tr><td>2<tr><td>3<td>4<td>5", ["x,,1", "x,,2", "3,4,5"]),
        ("<td rowspan=2>x<td>1<td rowspan=no>2<tbody><tr><td>3<td>4<td>5", ["x,1,2", "3,4,5"]),
        (
            f"<td rowspan=2>{'x' * 400}<td>1<td>2<tr><td>3<td>4",
            [f"{'x' * 400},1,2", f"{'x' * 300}…,3,4"],
        ),
    ],
    ids=range(5),
)
async def test_a_merged_cell_is_in_each_of_its_rows(rows, expected):
    text = (await html_to_markdown(f"<table><tr><th>a<th>b<th>c<tr>{rows}</table>")).text
    found = [",".join(map(str.strip, line.split("|")[1:-1])) for line in text.split("\n")[2:]]
    assert found == expected


async def test_a_table_used_for_layout_keeps_its_order_and_its_lines():
    html = "<table><tr><td>a<td>b<table><tr><th>c<th>d</table><tr><td><pre>e\n f</pre></table>"
    text = (await html_to_markdown(html)).text
    assert text == "a\n\nb\n\n| c | d |\n| --- | --- |\n\n```\ne\n f\n```"


async def test_deep_nesting_loses_no_text():
    assert (await html_to_markdown("top" + "<div>" * 5000 + "deep")).text.split() == ["top", "deep"]


TAGS = "p div li ul ol table tr td th caption b a pre code h1 form dl dd nav blockquote button"


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(["<", "</"]), st.sampled_from(TAGS.split()))))
async def test_no_tag_soup_loses_a_word(tags):
    html = "".join(f"{opening}{tag}> w{n}w " for n, (opening, tag) in enumerate(tags))
    text = (await html_to_markdown(html)).text
    assert [n for n in range(len(tags)) if f"w{n}w" not in text] == []


async def test_pdf():
    data = make_pdf("Café\nWater", "", "Well-\nknown wa-\nter", title="Tides")
    text = "[Page 1]\n\nCafé\nWater\n\n[Page 3]\n\nWell-known water"
    assert await read(data) == Document("Tides", text)


async def test_a_pdf_that_opens_without_a_password_is_read():
    assert (await read(make_pdf("open", password=""), for_search=True)).text == "open"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a PDF"),
        (make_pdf("cut short")[:200], "damaged"),
        (make_pdf("locked", password="key"), "password"),
        (make_pdf(""), "OCR"),
    ],
    ids=["empty", "cut", "locked", "blank"],
)
async def test_an_unreadable_pdf_says_why(data, cause):
    with pytest.raises(ToolError, match=cause):
        await read(data, "a.pdf")


async def test_a_huge_document_is_refused():
    with pytest.raises(OverLimit, match="100 MiB"):
        await read(bytes(MAX_DOCUMENT_BYTES + 1), "a.pdf")


@pytest.mark.parametrize(
    ("text", "ordering", "cmap"),
    [("海潮", "GB1", "UniGB"), ("海あ", "Japan1", "UniJIS"), ("바다", "Korea1", "UniKS")],
)
async def test_east_asian_text_whose_font_is_not_in_the_file(text, ordering, cmap):
    glyphs = " ".join(f"<{ord(character):04X}> Tj 12 0 Td" for character in text)
    content = f"BT /F 12 Tf 20 100 Td {glyphs} ET"
    pdf = f"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 300 200]/Contents 4 0 R/Resources<</Font<</F
  <</Type/Font/Subtype/Type0/BaseFont/Absent/Encoding/{cmap}-UCS2-H/DescendantFonts[
  <</Type/Font/Subtype/CIDFontType0/BaseFont/Absent
  /CIDSystemInfo<</Registry(Adobe)/Ordering({ordering})/Supplement 2>> >>]>> >> >> >> endobj
4 0 obj <</Length {len(content)}>> stream\n{content}\nendstream endobj
trailer <</Root 1 0 R>>"""
    assert (await read(pdf.encode(), for_search=True)).text == text


@pytest.mark.parametrize(
    ("head", "named"),
    [
        (b"\x89PNG\r\n", "a picture"),
        (b"BZh91AY&SY", "an archive"),
        (b"SQLite format 3\0", "SQLite"),
        (b"%!PS-Adobe-3.0\n", "PostScript"),
        (b'<?xml version="1.0"?>\n<svg xmlns="x">', "SVG"),
        (b"a\0b\0", "UTF-16"),
    ],
)
async def test_a_format_that_cannot_be_read_is_named(head, named):
    with pytest.raises(ToolError, match=named):
        await read(head, "notes.txt", for_search=True)


async def test_a_heading_in_a_menu_does_not_lend_its_anchor():
    page = b"<nav><h3 id=menu>Install</h3></nav><h2 id=install>Install</h2>Run it."
    [heading] = (await read(page, "a.html", for_search=True)).headings
    assert heading.anchor == "install"


async def test_for_search_a_page_loses_its_navigation_and_its_headings_have_anchors():
    html = """<nav><a href=/>Home</a></nav><h1 id=top>Tides<a class=headerlink href=#top>#</a></h1>
    <p>See <a href=/moon>the moon</a> or <a href=https://sky.example/>the sky</a>.
    <section id=one> <h2>Ebb</h2>a</section><a name=two></a><h2>Ebb</h2>b<h2>Flow</h2>c"""
    document = await read(html.encode(), "a.html", for_search=True)
    assert document.text.startswith("# Tides\n\nSee the moon or [the sky](https://sky.example/).")
    anchors = [(heading.text, heading.anchor) for heading in document.headings]
    assert anchors == [("Tides", "top"), ("Ebb", "one"), ("Ebb", "two"), ("Flow", None)]
