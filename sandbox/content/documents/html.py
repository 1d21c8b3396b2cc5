"""Web pages, as Markdown."""

import re
from collections import defaultdict, deque
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urljoin, urlsplit

from msgspec.structs import replace

from sandbox.content.documents import outline
from sandbox.content.documents.document import MAX_HEADING_CHARS, Document, Options, one_line
from sandbox.content.documents.plain import decode
from sandbox.content.documents.tables import repeated

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser, LexborNode

_LAYOUT_TABLES = "table[role=presentation], table:has(table, pre, h1, h2)"
_MAX_SPANS = {"rowspan": 65_534, "colspan": 1_000}  # as browsers have them
_NOT_PROSE = ["script", "style", "template", "svg", "title"]
_HEADINGS = "h1, h2, h3, h4, h5, h6"
_NAVIGATION = (
    "nav, [role=navigation], [role=search], "
    # As DocBook, Sphinx and MediaWiki mark theirs.
    "div.toc, .navheader, .navfooter, .toctree-wrapper, .mw-editsection"
)


def preload() -> None:
    page = b"<base href=a><h1>A</h1><a href=b>page</a>"
    read(page, Options("https://example.com/", for_search=True))


def read(html: str | bytes, options: Options) -> Document:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
    from selectolax.lexbor import LexborHTMLParser

    if isinstance(html, bytes):
        html = decode(html, options.charset, html=True)
    # Lexbor repairs the markup just as browsers do, so the converter sees what a reader would.
    tree = LexborHTMLParser(html)
    heading = tree.css_first("title:not(svg title)")
    title = " ".join(heading.text().split()) if heading else ""
    url = options.url
    if base := tree.css_first("base[href]"):
        with suppress(ValueError):
            url = urljoin(url or "", base.attributes["href"])
    tree.strip_tags(_NOT_PROSE)
    if tree.body is None:  # a frameset
        return Document(title, "")
    _unwrap_layout_tables(tree)
    _repeat_merged_cells(tree)
    anchors = {}
    if options.for_search:
        _drop_menus(tree)
        anchors = _anchors(tree)
        _drop_targets(tree, url)
    conversion = ConversionOptions(
        base_url=url or None,
        compact_tables=True,
        extract_metadata=False,
        hidden_content="reachable",  # closed tabs and the like
        inline_data_media="alt_text_only",
        sub_symbol="~",  # or 10<sup>3</sup> would read as 103
        sup_symbol="^",
        # Its clean-up guesses: it drops forms, for one, and some sites wrap every page in a form.
        preprocessing=PreprocessingOptions(enabled=False),
    )
    result = convert(tree.body.html or "", conversion)
    if result.warnings:  # it left something out, such as what is nested too deep
        return Document(title, tree.body.text(separator="\n", strip=True))
    text = (result.content or "").strip()
    if not options.for_search:
        return Document(title, text)
    headings = [
        replace(heading, anchor=found.popleft()) if (found := anchors.get(key)) else heading
        for heading in outline.of_markdown(text)
        for key in [_letters(heading.text)]
    ]
    return Document(title, text, headings=tuple(headings))


def _anchors(tree: "LexborHTMLParser") -> dict[str, deque[str | None]]:
    """The fragment of a URL that leads to each heading, by the heading's letters."""
    anchors = defaultdict[str, deque[str | None]](deque)
    for heading in tree.css(_HEADINGS):
        before = heading.prev
        while before and before.is_text_node and not before.text().strip():
            before = before.prev
        # Its own, one inside it, an empty element just before it, or the section that it opens.
        near = heading.parent if before is None else None if before.text().strip() else before
        names = map(_name_of, filter(None, [heading, heading.css_first("[id], a[name]"), near]))
        anchor = next((name for name in names if 0 < len(name) <= MAX_HEADING_CHARS), None)
        for link in heading.css(".headerlink"):
            link.remove()
        anchors[_letters(heading.text())].append(anchor)
    return anchors


def _name_of(node: "LexborNode") -> str:
    attributes = node.attributes if node.is_element_node else {}
    return attributes.get("id") or attributes.get("name") or ""


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)[:50]


def _drop_menus(tree: "LexborHTMLParser") -> None:
    """Remove menus and tables of contents."""
    for node in tree.css(_NAVIGATION):
        if not node.css_first("main, article, h1"):  # as an unclosed <nav> would hold
            node.remove()


def _drop_targets(tree: "LexborHTMLParser", url: str | None) -> None:
    """Remove the targets of pictures, and of links within the site."""
    for link in tree.css(".headerlink"):
        link.remove()
    own_site = ("", _site_of(url or ""))
    for link in tree.css("a[href]"):
        if _site_of(link.attributes["href"] or "") in own_site:
            link.unwrap()
        elif "title" in link.attributes:
            del link.attrs["title"]
    for picture in tree.css("img"):
        picture.replace_with(picture.attributes.get("alt") or "")


def _site_of(url: str) -> str:
    try:
        return urlsplit(url).netloc
    except ValueError:
        return ""


def _unwrap_layout_tables(tree: "LexborHTMLParser") -> None:
    """Turn tables that only lay a page out into paragraphs, as a Markdown cell is one line."""
    for table in tree.css(_LAYOUT_TABLES):
        sections = list(table.iter())
        rows = [row for section in sections for row in section.iter() if row.tag == "tr"]
        cells = [cell for row in rows for cell in row.iter()]
        for node in (*cells, *rows, *sections, table):
            node.insert_before(tree.create_node("p"))
            node.unwrap(delete_empty=True)


def _repeat_merged_cells(tree: "LexborHTMLParser") -> None:
    """Give each row its own copy of the cells that reach down into it."""
    if not tree.css_first("[rowspan]"):
        return
    for section in tree.css(":is(thead, tbody, tfoot):has(> tr > [rowspan])"):
        above: dict[int, tuple[LexborNode, int]] = {}  # by column: a copy, and its last row
        for y, row in enumerate(node for node in section.iter() if node.tag == "tr"):
            reaching = deque(sorted((x, copy) for x, (copy, last) in above.items() if last >= y))
            above = {x: above[x] for x, _ in reaching}
            column = 0
            for cell in [node for node in row.iter() if node.tag in ("td", "th")]:
                while reaching and reaching[0][0] <= column:
                    cell.insert_before(copy := reaching.popleft()[1])
                    column += _span(copy, "colspan") or 1
                if (height := _span(cell, "rowspan")) != 1:  # 0 is to the section's end
                    del cell.attrs["rowspan"]
                    above[column] = _copy_of(cell, tree), y + (height or _MAX_SPANS["rowspan"]) - 1
                column += _span(cell, "colspan") or 1
            for x, copy in reaching:  # the row may end before them
                for _ in range(column, x):
                    row.insert_child(tree.create_node("td"))
                row.insert_child(copy)
                column = x + (_span(copy, "colspan") or 1)


def _span(cell: "LexborNode", name: str) -> int:
    digits = re.match(r"\s*([0-9]{1,9})", cell.attributes.get(name) or "")
    return min(int(digits[1]), _MAX_SPANS[name]) if digits else 1


def _copy_of(cell: "LexborNode", tree: "LexborHTMLParser") -> "LexborNode":
    text = one_line(cell.text())
    if repeated(text) == text:
        return cell
    shortened = tree.create_node("td")
    shortened.attrs["colspan"] = str(_span(cell, "colspan"))
    shortened.insert_child(repeated(text))
    return shortened
