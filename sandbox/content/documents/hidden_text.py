"""Removing the text that a word processor neither shows nor prints. Only workers import this."""

import re
from collections.abc import Iterable
from typing import TypeVar
from xml.etree.ElementTree import Element, TreeBuilder, tostring
from xml.parsers import expat

Name = TypeVar("Name")
#: By a style's name: whether it hides text, if it says, and the style that it is based on.
_Styles = dict[str, tuple[bool | None, str]]

_OFF = ("0", "false", "off")
_WORD_RUNS = ("w:r", "m:r")  # of text, and of an equation
_WORD_FIELD_PARTS = ("w:fldChar", "w:instrText")  # a field may begin hidden and end shown
_ODF_HIDDEN = b'text:display="none"'
_RTF_HIDDEN = re.compile(rb"\\(v|deleted)(?![a-z])")
_RTF_TOKEN = re.compile(
    rb"(?P<text>\\'..|\\u-?\d+ ?|\\[{}\\~_]|[^\\{}]+"
    rb"|\\(?:tab|line|bullet|e[mn](?:dash|space)|[lr](?:dbl)?quote)(?![a-z]) ?)"
    rb"|\\(?P<word>[a-zA-Z]+)(?P<number>-?\d{1,10})? ?|\\?.",
    re.DOTALL,
)


def word_without_hidden(xml: bytes, styles_xml: bytes) -> bytes:
    """A part of a DOCX file, without the runs that are hidden directly or by a style."""
    styles: _Styles = {}
    if b"<w:vanish" in styles_xml:
        for style in _parse(styles_xml).iter("w:style"):
            styles[style.get("w:styleId", "")] = _vanishes(style), _value(style, "w:basedOn")
    hiding = (f'"{name}"'.encode() for name in styles if style_hides(styles, name))
    if b"<w:vanish" not in xml and not any(name in xml for name in hiding):
        return xml

    def prune(parent: Element, inherited: bool) -> None:
        if parent.tag == "w:p":
            inherited = bool(style_hides(styles, _value(parent, "w:pPr", "w:pStyle")))
        for child in parent:
            if child.tag in _WORD_RUNS:
                by_style = style_hides(styles, _value(child, "w:rPr", "w:rStyle"))
                if _first_set([_vanishes(child), by_style, inherited]):
                    child[:] = [each for each in child if each.tag in _WORD_FIELD_PARTS]
            prune(child, inherited)

    def is_hidden_paragraph(element: Element) -> bool:
        """Whether even its mark is hidden, so that it takes no number in a list."""
        if element.tag != "w:p" or (properties := element.find("w:pPr")) is None:
            return False
        by_style = style_hides(styles, _value(properties, "w:pStyle"))
        is_empty = not any(len(each) for each in element.iter() if each.tag in _WORD_RUNS)
        return is_empty and _first_set([_vanishes(properties), by_style])

    prune(root := _parse(xml), False)
    for body in root.iter("w:body"):
        body[:] = [child for child in body if not is_hidden_paragraph(child)]
    return tostring(root)


def odf_without_hidden(xml: bytes, styles_xml: bytes) -> bytes:
    """An OpenDocument file's content, without hidden sections and text in a hidden style."""
    if _ODF_HIDDEN not in xml and _ODF_HIDDEN not in styles_xml:
        return xml
    root = _parse(xml)
    styles: _Styles = {}
    for part in _parse(styles_xml or b"<none/>"), root:
        for style in part.iter("style:style"):
            hides = _is_undisplayed(style.find("style:text-properties"))
            styles[style.get("style:name", "")] = hides, style.get("style:parent-style-name", "")

    def prune(element: Element, inherited: bool) -> bool:
        """Return whether anything of the element is left."""
        by_style = style_hides(styles, element.get("text:style-name", ""))
        is_section = element.tag == "text:section"
        hidden = _first_set([(is_section and _is_undisplayed(element)) or by_style, inherited])
        kept: list[Element] = []
        element.text = None if hidden else element.text
        for child in element:
            child.tail = None if hidden else child.tail
            if prune(child, hidden):
                kept.append(child)
            elif child.tail:
                kept.append(span := Element("text:span"))
                span.text = child.tail
        element[:] = kept
        return bool(kept) or not hidden

    prune(root, False)
    return tostring(root)


def rtf_without_hidden(data: bytes) -> bytes:
    """An RTF file without hidden text and tracked deletions, which last until their group ends."""
    if not _RTF_HIDDEN.search(data):
        return data
    kept, hidden, position = bytearray(), [set[bytes]()], 0
    while token := _RTF_TOKEN.match(data, position):
        position = token.end()
        if token[0] == b"{":
            hidden.append(hidden[-1])
        elif token[0] == b"}" and len(hidden) > 1:
            hidden.pop()
        elif (word := token["word"]) in (b"v", b"deleted"):
            hidden[-1] = hidden[-1] - {word} if token["number"] == b"0" else hidden[-1] | {word}
        elif word == b"plain":
            hidden[-1] = set()
        elif word == b"bin":  # raw bytes follow
            position += max(0, int(token["number"] or 0))
        if not (token["text"] and hidden[-1]):
            kept += data[token.start() : position]
    return bytes(kept)


def _parse(xml: bytes) -> Element:
    """A tree whose names keep their prefixes, to which attributes' values may refer."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.Parse(xml, True)
    return builder.close()


def style_hides(styles: dict[Name, tuple[bool | None, Name]], name: Name) -> bool | None:
    """Whether a style hides text, or else the nearest that it is based on and that says."""
    for _ in styles:  # at most so many, as styles may be based on each other
        if name not in styles:
            break
        hides, name = styles[name]
        if hides is not None:
            return hides
    return None


def _first_set(choices: Iterable[bool | None]) -> bool:
    return next((choice for choice in choices if choice is not None), False)


def _find(element: Element | None, *tags: str) -> Element | None:
    for tag in tags:  # one at a time, since in a path a prefix must be declared
        element = None if element is None else element.find(tag)
    return element


def _value(element: Element, *tags: str) -> str:
    return "" if (found := _find(element, *tags)) is None else found.get("w:val", "")


def _vanishes(element: Element) -> bool | None:
    vanish = _find(element, "w:rPr", "w:vanish")
    return None if vanish is None else vanish.get("w:val") not in _OFF


def _is_undisplayed(element: Element | None) -> bool | None:
    display = None if element is None else element.get("text:display")
    return {"none": True, "true": False}.get(display or "")
