"""Office and OpenDocument files, RTF and EPUB. Text documents become Markdown."""

import re
import zlib
from typing import TYPE_CHECKING

from sandbox.content.documents.document import Document, Options
from sandbox.content.documents.formats import OLE, ZIP, unreadable
from schemas.errors import OverLimit, ToolError

if TYPE_CHECKING:
    from sandbox.content.documents.package import Package

_LOCKED = "The document is protected by a password."
_OFFICE_PARTS = {"[Content_Types].xml", "mimetype"}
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

    from sandbox.content.documents import package, sheets, slides  # noqa: F401

    package.ElementTree.fromstring("<a/>").find(".//{*}b")  # type: ignore[attr-defined]


def read(data: bytes, options: Options) -> Document:
    from xml.etree.ElementTree import ParseError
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
        KeyError,
        zlib.error,
    ) as error:
        raise ToolError(f"The document is damaged ({error!s:.200}).") from None


def _read(data: bytes, options: Options) -> Document:
    import anydoc

    from sandbox.content.documents import sheets, slides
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
    if package and (marked := _mended_parts(package)):
        data = package.with_parts(marked)
    if package and format in ("pptx", "odp"):
        return slides.read(Package(data), title, options)
    text = _ANCHOR.sub("", anydoc.to_markdown_bytes(data, format)).strip()
    return Document(title, _with_notes_in_place(text))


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

    Raised and lowered text gets marks around it, and a hyphen that doesn't break becomes text.
    """
    marked: dict[str, bytes] = {}
    for name in package.names & {"word/document.xml", "word/footnotes.xml", "word/endnotes.xml"}:
        xml, count = _WORD_SCRIPT.subn(lambda run: _marked(run, _MARKS[run[2]]), package.read(name))
        xml, hyphens = _WORD_HYPHEN.subn(b"<w:t>-</w:t>", xml)
        marked |= {name: xml} if count or hyphens else {}
    if "content.xml" in package.names:
        xml = package.read("content.xml")
        styles = {
            name: _MARKS[b"sub" if position in (b"sub", b"-") else b"super"]
            for name, position in _ODF_SCRIPT_STYLE.findall(xml)
        }
        if styles:
            marked["content.xml"] = _ODF_SPAN.sub(lambda s: _marked(s, styles.get(s[2], b"")), xml)
    return marked


def _marked(run: re.Match[bytes], mark: bytes) -> bytes:
    return run[1] + mark + run[3] + mark
