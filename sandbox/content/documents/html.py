"""HTML to Markdown."""

from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from sandbox.content.documents.document import Document, convert_in_worker
from sandbox.content.documents.plain import decode

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser

_LAYOUT_TABLES = "table[role=presentation], table:has(table, pre, h1, h2)"
_NOT_PROSE = ["script", "style", "template", "svg", "title"]


async def html_to_markdown(
    html: str | bytes, *, url: str | None = None, charset: str | None = None, timeout: float = 30
) -> Document:
    """Convert a page, keeping its headings, lists, tables, code and links.

    Args:
        html: The page. Bytes are read as a browser would read them.
        url: Where the page came from, which makes its links absolute.
        charset: The charset in its Content-Type header.
        timeout: Seconds that the conversion may take.

    Raises:
        ToolError: The page is too large, too slow to read or crashes the reader.
    """
    return await convert_in_worker(_convert, html, url, charset, preload=_preload, timeout=timeout)


def _preload() -> None:
    _convert(b"<base href=a><h1>A</h1><a href=b>page</a>", "https://example.com/", None)


def _convert(html: str | bytes, url: str | None, charset: str | None) -> Document:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
    from selectolax.lexbor import LexborHTMLParser

    if isinstance(html, bytes):
        html = decode(html, charset, html=True)
    # Lexbor repairs the markup just as browsers do, so the converter sees what a reader would.
    tree = LexborHTMLParser(html)
    heading = tree.css_first("title:not(svg title)")
    title = " ".join(heading.text().split()) if heading else ""
    if base := tree.css_first("base[href]"):
        with suppress(ValueError):
            url = urljoin(url or "", base.attributes["href"])
    tree.strip_tags(_NOT_PROSE)
    if tree.body is None:  # a frameset
        return Document(title, "")
    _unwrap_layout_tables(tree)
    options = ConversionOptions(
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
    result = convert(tree.body.html or "", options)
    if result.warnings:  # it left something out, such as what is nested too deep
        return Document(title, tree.body.text(separator="\n", strip=True))
    return Document(title, (result.content or "").strip())


def _unwrap_layout_tables(tree: "LexborHTMLParser") -> None:
    """Turn tables that only lay a page out into paragraphs, as a Markdown cell is one line."""
    for table in tree.css(_LAYOUT_TABLES):
        sections = list(table.iter())
        rows = [row for section in sections for row in section.iter() if row.tag == "tr"]
        cells = [cell for row in rows for cell in row.iter()]
        for node in (*cells, *rows, *sections, table):
            node.insert_before(tree.create_node("p"))
            node.unwrap(delete_empty=True)
