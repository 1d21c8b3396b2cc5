"""What a chunk is found by: the headings above it, and its words without what only clutters them.

This text is embedded and indexed. Searches return the chunk as it was written.
"""

import calendar
import re
import unicodedata
from collections.abc import Iterable

from sandbox.content.documents.document import one_line

_MAX_CONTEXT_CHARS = 250
_MAX_MONTHS = 3
_NUMBERING = re.compile(r"^(?:Chapter )?\d{1,2}\.[\d.]* ")
_CAMEL_CASE = re.compile(r"\b(?=\w*[a-z][A-Z])\w+")
_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-\d\d")
_TARGET = r"\((?:[a-z]+:|[#/.]|[\w-]+[/.])[^()\s]*+(?:\([^()\s]*+\)[^()\s]*+)?(?: \"[^\"\n]*+\")?\)"
_LINK = re.compile(rf"!?\[([^\[\]]*+)\]{_TARGET}")
_LINK_DEFINITION = re.compile(r"^\[[^\[\]\n]++\]: \S++$", re.MULTILINE)
# A table of contents: a list of links within the document, or lines of dots that lead to numbers.
_CONTENTS_LINE = re.compile(
    r"^ *+(?:[-*+]|\d+\.) \[[^\[\]\n]*+\]\(#[^()\n]*+\)$|^.{0,200}?(?: ?\.){5,}+ ?\d[\d, ]*+$",
    re.MULTILINE,
)
_ENCODED = re.compile(r"(?<![\w+/])(?=[\w+/]{0,99}\d)[A-Za-z0-9+/]{200,}+=*")
_CJK = r"[\u3040-\u30ff\u3400-\u9fff]"
# Soft hyphens, and line breaks in scripts that have no spaces.
_INVISIBLE_BREAK = re.compile(rf"\xad\n?|\n(?<={_CJK}\n)(?={_CJK})")
_BROKEN_WORD = re.compile(r"\b([^\W\d]++)-\n *([^\W\d]++)")
_HYPHENATED = re.compile(r"\b([^\W\d]++)-\n?([^\W\d]++)")
_LIGATURE = re.compile("[\ufb00-\ufb06]")


def context_of(names: Iterable[str]) -> str:
    """The line that goes before a chunk: its document's name and its headings."""
    plain = (_NUMBERING.sub("", one_line(name)) for name in names)
    line = " > ".join(dict.fromkeys(filter(None, plain)))
    return _CAMEL_CASE.sub(_with_its_words, line)[-_MAX_CONTEXT_CHARS:]


def _with_its_words(name: re.Match[str]) -> str:
    return f"{name[0]} {re.sub('(?<=[a-z])(?=[A-Z])', ' ', name[0])}"


def search_text(context: str, chunk: str, *, typeset: bool) -> str:
    """The text to index for a chunk.

    Args:
        typeset: Whether any hyphen may have come from a line's end, as in a PDF.
    """
    if "](" in chunk or ".." in chunk or ". ." in chunk:
        chunk = _CONTENTS_LINE.sub("", chunk)
        for _ in range(2):  # a badge is a picture inside a link
            chunk = _LINK.sub(r"\1", chunk)
    chunk = _ENCODED.sub("", _LINK_DEFINITION.sub("", chunk))
    if not chunk.isascii():
        chunk = _INVISIBLE_BREAK.sub("", chunk)
        chunk = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), chunk)
    # "infor-mation" may be one word or two, so it is found as either.
    joined = map("".join, (_HYPHENATED if typeset else _BROKEN_WORD).findall(chunk))
    dates = list(dict.fromkeys(_DATE.findall(chunk)))[:_MAX_MONTHS]
    months = (f"{calendar.month_name[int(month)]} {year}" for year, month in dates)
    if not (words := f"{chunk.strip()}\n{' '.join([*joined, *months])}".strip()):
        return "Contents"  # not the headings alone, which would outrank the text under them
    return f"{context}\n{words}" if context else words
