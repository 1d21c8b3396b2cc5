"""Office and OpenDocument files, RTF and EPUB. Text documents become Markdown."""

import re
import struct
import zlib
from typing import TYPE_CHECKING

from sandbox.content.documents.document import Document, Options
from sandbox.content.documents.formats import OLE, ZIP, unreadable
from sandbox.content.documents.tables import with_merged_cells
from schemas.errors import OverLimit, ToolError

if TYPE_CHECKING:
    from sandbox.content.documents.package import Package

_LOCKED = "The document is protected by a password."
_MAY_HAVE_HIDDEN = "its formatting is damaged, so its text may include what was hidden or deleted"
_OFFICE_PARTS = {"[Content_Types].xml", "mimetype"}
_WORD_PARTS = "word/document.xml", "word/footnotes.xml", "word/endnotes.xml"
# The marks that the reader of HTML gives raised and lowered text.
_MARKS = {b"super": b"^", b"sub": b"~"}
_WORD_SCRIPT = re.compile(
    rb'(<w:vertAlign w:val="(super|sub)script"\s*/>(?:<w:[^<>]*/>)*</w:rPr>'
    rb"<w:t(?: [^<>]*)?>)([^<]+)"
)
_WORD_HYPHEN = re.compile(rb"<w:noBreakHyphen\s*/>")
_ODF_SCRIPT_STYLE = re.compile(
    rb'style:name="([^"]+)"[^<]*<[^<>]*text-position="(super|sub|[1-9]|-)'
)
_ODF_SPAN = re.compile(rb'(<text:span text:style-name="([^"]+)">)([^<]+)')
_NOTE_MARK = re.compile(r"\[\^\d+\]")
_NOTE = re.compile(rf"^({_NOTE_MARK.pattern}): .*(?:\n+ .*)*", re.MULTILINE)
_ANCHOR = re.compile(r'<a id="[^"<>]*"></a>')


def preload() -> None:
    import anydoc  # noqa: F401

    from sandbox.content.documents import (  # noqa: F401
        hidden_text,
        number_formats,
        old_word,
        package,
        sheets,
        slides,
    )

    number_formats.preload()
    package.ElementTree.fromstring("<a/>").find(".//{*}b")  # type: ignore[attr-defined]


def read(data: bytes, options: Options) -> Document:
    from xml.etree.ElementTree import ParseError
    from xml.parsers.expat import ExpatError
    from zipfile import BadZipFile

    import anydoc
    from python_calamine import CalamineError, PasswordError

    try:
        return _read(data, options)
    except (anydoc.EncryptedError, PasswordError):
        raise ToolError(_LOCKED) from None
    except anydoc.ResourceLimitError as error:
        raise OverLimit(f"The document is too large or too deeply nested ({error}).") from None
    except (
        anydoc.ConvertError,
        CalamineError,
        BadZipFile,
        ParseError,
        ExpatError,
        KeyError,
        zlib.error,
    ) as error:
        raise ToolError(f"The document is damaged ({error!s:.200}).") from None


def _read(data: bytes, options: Options) -> Document:
    import anydoc

    from sandbox.content.documents import hidden_text, old_word, sheets, slides
    from sandbox.content.documents.package import Package

    package = Package(data) if data.startswith(ZIP) else None
    if package and "META-INF/manifest.xml" in package.names:
        if b":encryption-data" in package.read("META-INF/manifest.xml"):
            raise ToolError(_LOCKED)
    elif data.startswith(OLE) and "EncryptedPackage".encode("utf-16-le") in data:
        raise ToolError(_LOCKED)
    format = anydoc.format_from_bytes(data)
    if format is None:
        if package and package.names & _OFFICE_PARTS:
            raise unreadable("a drawing or another kind of package, or else damaged")
        raise unreadable("a zip archive" if package else "an Outlook message or another OLE file")
    title = package.title() if package else ""
    if format in ("xlsx", "ods"):
        return sheets.read(data, package, title, options)
    mended = _mended_parts(package) if package else {}
    if package and mended:
        data = package.with_parts(mended)
    if package and format in ("pptx", "odp"):
        return slides.read(Package(data) if mended else package, title, options)
    warnings: tuple[str, ...] = ()
    if format == "rtf":
        data = hidden_text.rtf_without_hidden(data)
    elif format == "doc":
        try:
            data = old_word.doc_without_hidden(data)
        except (OSError, ValueError, struct.error):  # anydoc may read it all the same
            warnings = (_MAY_HAVE_HIDDEN,)
    text = _ANCHOR.sub("", anydoc.to_markdown_bytes(data, format)).strip()
    text = with_merged_cells(text, data, format)
    return Document(title, _with_notes_in_place(text), warnings)


def _with_notes_in_place(markdown: str) -> str:
    """Move each footnote to the paragraph that cites it, from under the document's last heading."""
    notes = {found[1]: found[0] for found in _NOTE.finditer(markdown)}
    if not notes:
        return markdown
    blocks = []
    for block in _NOTE.sub("", markdown).rstrip().split("\n\n"):
        blocks += [block, *(notes.pop(mark) for mark in _NOTE_MARK.findall(block) if mark in notes)]
    return "\n\n".join([*blocks, *notes.values()])


def _mended_parts(package: "Package") -> dict[str, bytes]:
    """The parts that the library would misread, mended: 10³ would read 103, and 5-7 might read 57.

    Raised and lowered text gets marks around it, a hyphen that doesn't break becomes text, and
    hidden text goes.
    """
    from sandbox.content.documents.hidden_text import odf_without_hidden, word_without_hidden

    mended: dict[str, bytes] = {}
    for name in package.names & {*_WORD_PARTS, "content.xml"}:
        original = package.read(name)
        if name in _WORD_PARTS:
            xml = _WORD_SCRIPT.sub(lambda run: _marked(run, _MARKS[run[2]]), original)
            xml = _WORD_HYPHEN.sub(b"<w:t>-</w:t>", xml)
            xml = word_without_hidden(xml, package.read_if_present("word/styles.xml"))
        else:
            xml = odf_without_hidden(_odf_marked(original), package.read_if_present("styles.xml"))
        if xml != original:
            mended[name] = xml
    return mended


def _odf_marked(xml: bytes) -> bytes:
    marks = {
        name: _MARKS[b"sub" if position in (b"sub", b"-") else b"super"]
        for name, position in _ODF_SCRIPT_STYLE.findall(xml)
    }
    return _ODF_SPAN.sub(lambda span: _marked(span, marks.get(span[2], b"")), xml) if marks else xml


def _marked(run: re.Match[bytes], mark: bytes) -> bytes:
    return run[1] + mark + run[3] + mark
