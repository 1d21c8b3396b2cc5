"""Replacing text in a file, and leaving every other byte as it was."""

from __future__ import annotations

import itertools
import os

from sandbox.in_box import Channel, OverLimit, Record, ToolError, files, forked
from sandbox.in_box.replacement import Replacement

from .text_file import TextFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    Span = tuple[int, int]

IMPORT_AHEAD = True

MAX_BYTES = 128 * 1024 * 1024

_SHOWN_MATCHES, _SHOWN_LINES, _SHOWN_CHARS = 5, 12, 200
_CONTEXT_LINES = 2
#: How far a near miss is looked for.
_COMPARED_LINES = 200_000
#: Where counting stops, for an `old` that had to occur only once.
_COUNTED_MATCHES = 1000
#: Up to these, an edit is over sooner than a fork is made. A search costs at worst the file's size
#: times the length of `old`.
_QUICK_BYTES, _QUICK_COMPARISONS = 256 * 1024, 10**8


class Edited(Record):
    path: str
    replacements: int
    #: Where the first one begins.
    line: int
    #: The lines around the first one, as they are now, with their numbers.
    snippet: str


async def edit(
    channel: Channel, path: str, old: str, new: str, replace_all: bool, encoding: str | None
) -> Edited:
    """Edit a file: here if that is sure to be quick, and otherwise in a fork."""
    path = files.resolve(path)
    size = os.stat(path).st_size

    def work() -> tuple[int, int, str]:
        return _edit(path, old, new, replace_all, encoding, in_fork=not is_quick)

    is_small = len(old) <= size <= _QUICK_BYTES and size * len(old) <= _QUICK_COMPARISONS
    is_quick = is_small and not replace_all and not encoding
    return Edited(path, *(work() if is_quick else await forked.run_in_fork(work)))


def _edit(
    path: str, old: str, new: str, replace_all: bool, encoding: str | None, in_fork: bool
) -> tuple[int, int, str]:
    """Return the number of replacements, and the line and the snippet of the first."""
    with TextFile(path, encoding) as file:
        if file.size > MAX_BYTES:
            raise OverLimit(f"An edit takes files of up to {MAX_BYTES >> 20} MB. Use sed.")
        if file.is_binary:
            raise ToolError(f"{path} is not text. If it is, pass its `encoding`.")
        body = file.body()
    text, errors = decode_reversibly(body, file.encoding, path)
    if not encoding and not (old + new).isascii() and not is_valid(body, file.encoding):
        raise ToolError(
            f"{path} is not {file.encoding}, so characters beyond ASCII can't be found or written "
            f"in it. Pass its `encoding`: cp1252, say, or {file.encoding} if it is only damaged."
        )

    # Unless the caller spells out carriage returns, a newline means whichever the file has.
    lenient = "\r" not in old and "\r" in text
    lined = file.with_lf(text)
    find = _finder(lined if lenient else text, old, lenient)
    found = _spans(find, overlapping=not replace_all)
    spans = list(itertools.islice(found, None if replace_all else _COUNTED_MATCHES))
    if not spans:
        raise ToolError(f"`old` is not in {path}. {nearest_lines(lined, old, '`old`')}")
    if len(spans) > 1 and not replace_all:
        count = f"at least {len(spans)}" if len(spans) == _COUNTED_MATCHES else len(spans)
        raise ToolError(
            f"`old` is in {path} {count} times. Add lines around it to single one out, or "
            f"set `replace_all`.\n{_matching_lines(lined, spans)}"
        )
    edited = _splice(text, lined, spans, new, lenient)
    try:
        content = edited.encode(file.encoding, errors)
    except UnicodeEncodeError as error:
        raise ToolError(f"{file.encoding} has no {error.object[error.start]!r}.") from None

    if in_fork:
        forked.ignore_cancelling()
    with Replacement(path) as replacement:
        replacement.write(file.mark)
        replacement.write(content)
        files.require_unchanged(file.status, os.stat(path), path)  # or another's write is lost
    start, line = spans[0][0], _line_at(lined, spans[0][0])
    return len(spans), line, _snippet(file.with_lf(edited), start, line, new.count("\n"))


def _snippet(text: str, start: int, line: int, new_lines: int) -> str:
    """Show a replacement between its neighbours. Of a long one, only where it joins them."""
    line_start = at = text.rfind("\n", 0, start) + 1
    first = max(line - _CONTEXT_LINES, 1)
    for _ in range(line - first):
        at = text.rfind("\n", 0, at - 1) + 1
    last, shown = line + new_lines + _CONTEXT_LINES, []
    for number in range(first, last + 1):
        if at >= len(text):
            break
        end = text.find("\n", at) + 1 or len(text)
        if min(number - first, last - number) < _SHOWN_LINES // 2:
            left = max(at, start - _SHOWN_CHARS // 2) if at == line_start else at
            shown.append(_numbered(number, text[left : min(end, left + _SHOWN_CHARS)]))
        elif shown[-1] != "…":
            shown.append("…")
        at = end
    return "\n".join(shown)


def decode_reversibly(body: bytes, encoding: str, path: str) -> tuple[str, str]:
    """Return text, and the error handler with which it encodes to these very bytes."""
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    try:
        text = body.decode(encoding, errors)
        if text.encode(encoding, errors) == body:
            return text, errors
    except UnicodeError:
        pass
    raise ToolError(f"Editing {path} as {encoding} would change other bytes of it.")


def is_valid(body: bytes, encoding: str) -> bool:
    try:
        body.decode(encoding)
    except UnicodeError:
        return False
    return True


def _finder(text: str, old: str, lenient: bool) -> Callable[[int], Span | None]:
    if lenient and "\n" in old and "\r\n" in text:
        import re

        # The look-behind keeps a match from starting between a CR and its LF.
        pattern = re.compile(r"(?:\r\n|(?<!\r)\n)".join(map(re.escape, old.split("\n"))))
        return lambda start: match.span() if (match := pattern.search(text, start)) else None
    return lambda start: (at, at + len(old)) if (at := text.find(old, start)) >= 0 else None


def _spans(find: Callable[[int], Span | None], overlapping: bool) -> Iterator[Span]:
    start = 0
    while span := find(start):
        yield span
        start = span[0] + 1 if overlapping else span[1]


def _splice(text: str, lined: str, spans: list[Span], new: str, lenient: bool) -> str:
    """Put `new` in each span. If `lenient`, its lines end as the line there does, or the last."""
    with_lf = new.replace("\r\n", "\n")
    with_crlf, with_cr = with_lf.replace("\n", "\r\n"), with_lf.replace("\n", "\r")
    pieces: list[str] = []
    done, line_end, fitted = 0, -1, new
    for start, end in spans:
        if lenient and line_end < start:
            line_end = lined.find("\n", start)
            model = line_end if line_end >= 0 else lined.rfind("\n")
            ending = text[max(model - 1, 0) : model + 1]
            fitted = with_crlf if ending == "\r\n" else with_cr if ending.endswith("\r") else new
            line_end = line_end if line_end >= 0 else len(text)
        pieces += text[done:start], fitted
        done = end
    return "".join([*pieces, text[done:]])


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _matching_lines(text: str, spans: list[Span]) -> str:
    shown = []
    for start, _ in spans[:_SHOWN_MATCHES]:
        left = max(text.rfind("\n", 0, start) + 1, start - _SHOWN_CHARS // 2)
        shown.append(_numbered(_line_at(text, start), text[left : left + _SHOWN_CHARS]))
    return "\n".join(shown)


def nearest_lines(text: str, old: str, name: str) -> str:
    """Show the lines most like `old`. Each similar line votes for where `old` would begin."""
    lines = text.split("\n", _COMPARED_LINES)[:_COMPARED_LINES]
    wanted = [line.strip() for line in old.split("\n")]
    places = {line: index for index, line in enumerate(wanted) if line}
    longest = max(wanted, key=len)
    triples = {longest[at : at + 3] for at in range(min(len(longest) - 2, 60))}
    votes: dict[int, float] = {}
    for number, line in enumerate(map(str.strip, lines)):
        if line in places:
            start, weight = number - places[line], float(len(line) + 1)
        elif (shared := sum(triple in line for triple in triples)) > len(triples) / 3:
            start, weight = number - places[longest], shared + 1 / len(line)
        else:
            continue
        votes[start] = votes.get(start, 0) + weight
    if not votes:
        return "Nothing like it is either. Read the file again."
    start = max(max(votes, key=votes.__getitem__), 0)
    nearest = lines[start : start + min(len(wanted), _SHOWN_LINES)]
    shown = "\n".join(_numbered(start + 1 + index, line) for index, line in enumerate(nearest))
    unseen = sorted(filter(_is_hard_to_see, set(shown).difference(old, "\n")))[:_SHOWN_MATCHES]
    codes = ", ".join("a tab" if each == "\t" else f"U+{ord(each):04X}" for each in unseen)
    hint = f", which unlike {name} hold {codes}" if unseen else ""
    return f"It must match exactly, indentation included. The nearest lines{hint}:\n{shown}"


def _is_hard_to_see(character: str) -> bool:
    """A tab, a no-break space, a combining accent or the like."""
    return not character.isprintable() or "\u0300" <= character <= "\u036f"


def _numbered(number: int, text: str) -> str:
    line = text[:_SHOWN_CHARS].partition("\n")[0].rstrip("\r")
    return f"{number}: {line}"
