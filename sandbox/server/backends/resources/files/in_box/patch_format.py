"""Reading a patch: a unified diff as `diff -u` and git write it, or OpenAI's `*** Begin Patch`."""

from __future__ import annotations

import codecs
import re

from sandbox.in_box import InvalidParams

_RANGES = re.compile(r"@@ -(\d{1,15})(?:,(\d{1,15}))? \+\d+(?:,(\d{1,15}))? @@")
_OPENAI_HEADER = re.compile(r"\*\*\* (Add|Update|Delete) File: *(\S.*)")
_GIT_HEADER = re.compile(r"(new file mode|deleted file mode|new mode|(?:rename|copy) \w+) (.+)")
_NO_FILE = "/dev/null"
#: How git's hash of an empty file begins, by SHA-1 and by SHA-256.
_EMPTY_BLOB = re.compile(r"\.\.(e69d|473a)")
#: The date that `diff -N` gives a file that isn't there, in any time zone.
_EPOCH = re.compile(r"\t(1970-01-01|1969-12-31) ")


class Hunk:
    """Changes to neighbouring lines of a file."""

    def __init__(self) -> None:
        #: How many lines of the old file come before it, if the patch says.
        self.start: int | None = None
        #: Lines that come somewhere before it, such as a class's first and then a method's.
        self.anchors: list[str] = []
        #: Each begins with a space, `-` or `+`.
        self.lines: list[str] = []
        self.at_end = False
        #: Whether the new file ends with a newline, if the hunk says.
        self.final_newline: bool | None = None

    def old_lines(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]


class Change:
    """What a patch does to one file. A new file has no `source`, and a deleted one no `target`."""

    def __init__(self, source: str | None, target: str | None, dialect: str) -> None:
        self.source, self.target = source, target
        #: "openai", "git" or "diff". In the last, two names are those of one file's two versions.
        self.dialect = dialect
        self.hunks: list[Hunk] = []
        self.needs_hunks = False
        self.is_copy = False
        self.mode: int | None = None


def parse(patch: str) -> list[Change]:
    """Return a patch's changes, or raise InvalidParams."""
    patch = patch[1:] if patch.startswith("\ufeff") else patch
    if patch.count("\r\n") == patch.count("\n"):  # the patch itself was saved with CRLF
        patch = patch.replace("\r\n", "\n")
    reader = _Reader(patch)
    first = next((line for line in reader.lines if line.startswith(("*** ", "--- ", "@@"))), "")
    changes = reader.openai() if first.startswith("*** ") else reader.unified()
    if not changes:
        raise InvalidParams(
            "`patch` names no file. Begin each file's hunks with the lines `--- a/PATH` and "
            "`+++ b/PATH`, or with `*** Update File: PATH`."
        )
    return changes


class _Reader:
    """A place in a patch's lines."""

    def __init__(self, patch: str) -> None:
        trimmed = patch.rstrip("\n")
        self.lines = trimmed.split("\n")
        #: They may be a hunk's last lines, which have lost their space.
        self._final_empty_lines = max(len(patch) - len(trimmed) - 1, 0)
        self._at = 0

    def openai(self) -> list[Change]:
        changes: list[Change] = []
        for at, line in enumerate(self.lines):
            self._at = at
            if line.rstrip() == "*** End Patch":
                if any(map(_OPENAI_HEADER.match, self.lines[self._at :])):
                    raise self._error("ends the patch, and yet more files follow")
                return changes
            if header := _OPENAI_HEADER.match(line):
                verb, path = header[1], self._path(header[2].rstrip())
                source, target = None if verb == "Add" else path, None if verb == "Delete" else path
                changes.append(Change(source, target, "openai"))
            elif changes:
                self._add_openai_line(changes[-1], line)
        if any(line.rstrip() == "*** Begin Patch" for line in self.lines):
            raise InvalidParams("`patch` has no `*** End Patch`, so it may have been cut off.")
        return changes

    def _add_openai_line(self, change: Change, line: str) -> None:
        hunks = change.hunks
        if not line and self._line(self._at + 1).startswith("*** "):
            return  # a gap between files
        if not change.target:
            raise self._error("follows `*** Delete File`, which takes no lines")
        if line.startswith("*** Move to: ") and change.source:
            change.target = self._path(line.partition(":")[2].strip())
            return
        if not hunks or (line.startswith("@@") and hunks[-1].lines):
            hunks.append(Hunk())
        if line.startswith("@@"):
            if line[2:].strip() and not _RANGES.match(line):
                hunks[-1].anchors.append(line[2:].strip())
        elif line.rstrip() == "*** End of File":
            hunks[-1].at_end = True
        elif not change.source and line[:1] != "+":
            raise self._error("is in a new file, so it must begin with +")
        else:
            self._add_line(hunks[-1], line)

    def unified(self) -> list[Change]:
        changes: list[Change] = []
        git: Change | None = None  # whose header is being read
        while self._at < len(self.lines):
            line = self.lines[self._at].rstrip("\r")
            if line.startswith("@@"):
                if not changes:
                    return []
                changes[-1].hunks.append(self._hunk())
                git = None
                continue
            if line.startswith("diff --git "):
                names = line[len("diff --git ") :]
                # They differ only if a rename's or a copy's lines follow, which then name both.
                old, new = names[: len(names) // 2], names[len(names) // 2 + 1 :]
                git = Change(*_without_prefixes(self._name(old), self._name(new)), "git")
                changes.append(git)
            elif self._is_file_header(self._at):
                old, new = self._name(line[4:]), self._name(self.lines[self._at + 1][4:])
                if old == new == _NO_FILE:
                    raise self._error("names no file")
                if not git:
                    changes.append(Change(None, None, "diff"))
                changes[-1].source, changes[-1].target = _without_prefixes(old, new)
                changes[-1].needs_hunks, git = True, None
                self._at += 1
                if _EPOCH.search(self.lines[self._at]) and " +0,0 " in self._line(self._at + 1):
                    changes[-1].target = None
            elif line.startswith(("Binary files ", "GIT binary patch")):
                raise self._error("is about a binary file, which a patch here can't change")
            elif git:
                self._add_git_line(git, line)
            self._at += 1
        for change in changes:
            if not (name := change.source or change.target):
                raise InvalidParams("`patch` has a git header that names no file.")
            does_nothing = change.source == change.target and not change.mode
            if (change.needs_hunks or does_nothing) and not change.hunks:
                raise InvalidParams(f"`patch` has no `@@` line for {name}. Was it cut off?")
        return changes

    def _add_git_line(self, change: Change, line: str) -> None:
        if re.fullmatch(r"(index \S+|.* mode) 1[26]0000", line):
            raise self._error("is about a symbolic link or a submodule. Use `git apply` for it")
        if line.startswith("index ") and not change.source:
            change.needs_hunks = not _EMPTY_BLOB.search(line)
        if not (header := _GIT_HEADER.match(line)):
            return
        key, value = header.groups()
        if key == "deleted file mode":
            change.target = None
        elif key.endswith("mode"):
            change.mode = 0o755 if value.endswith("755") else 0o644
            change.source = None if key == "new file mode" else change.source
        elif key.endswith("from"):
            change.source, change.is_copy = self._name(value), key.startswith("copy")
        elif key.endswith("to"):
            change.target = self._name(value)

    def _hunk(self) -> Hunk:
        """Read a hunk. Its header's counts say where it ends, unless they are wrong."""
        hunk, end, header, old, new = Hunk(), None, self._at, 0, 0
        if ranges := _RANGES.match(self.lines[self._at]):
            start, old, new = (int(number or 1) for number in ranges.groups())
            hunk.start, end = max(start - bool(old), 0), self._counted_end(old, new)
        self._at += 1
        while self._at < (end or len(self.lines)) and (end or not self._is_boundary(self._at)):
            line = self.lines[self._at]
            if line.startswith("\\") and hunk.lines:  # "\ No newline at end of file"
                hunk.at_end, hunk.final_newline = True, hunk.lines[-1][0] == "-"
            elif line or end or not self._is_boundary(self._at + 1):
                self._add_line(hunk, line)
            self._at += 1
        missing = old - len(hunk.old_lines()), new - sum(line[0] != "-" for line in hunk.lines)
        is_short = min(missing) >= 0 and max(missing) > self._final_empty_lines
        if self._at == len(self.lines) and (is_short or not hunk.lines):
            self._at = header
            raise self._error(
                "counts more lines than follow, so the patch may have been cut off. If it is "
                "whole, correct the counts or write only `@@`"
            )
        return hunk

    def _counted_end(self, old: int, new: int) -> int | None:
        at = self._at + 1
        while at < len(self.lines) and (old or new or self.lines[at].startswith("\\")):
            mark = self.lines[at][:1] or " "
            old, new, at = old - (mark in " -"), new - (mark in " +"), at + 1
            if mark not in " -+\\" or old < 0 or new < 0:
                return None
        after = at + (self._line(at) == "")
        # `git format-patch` ends with a signature.
        ends_here = self._is_boundary(after) or self._line(at) == "-- "
        return at if ends_here and not (old or new) else None

    def _add_line(self, hunk: Hunk, line: str) -> None:
        if line[:1] not in " -+":
            raise self._error("is in a hunk, so it must begin with a space, - or +")
        hunk.lines.append(line or " ")  # editors and models drop an empty line's space

    def _is_boundary(self, at: int) -> bool:
        starts = ("@@", "diff ", "Index: ", "Only in ", "Binary files ", "```")
        return (
            at >= len(self.lines) or self.lines[at].startswith(starts) or self._is_file_header(at)
        )

    def _is_file_header(self, at: int) -> bool:
        return self._line(at).startswith("--- ") and self._line(at + 1).startswith("+++ ")

    def _line(self, at: int) -> str:
        return self.lines[at] if at < len(self.lines) else ""

    def _name(self, text: str) -> str:
        """A header's path, without its date, and without the quotes that git puts on an odd one."""
        name = text.partition("\t")[0].rstrip("\r")
        if len(name) > 1 and name[0] == name[-1] == '"':
            try:
                name = (
                    codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode()
                )
            except UnicodeError:
                raise self._error("has a name that isn't UTF-8") from None
        return self._path(name)

    def _path(self, name: str) -> str:
        if not name or "\0" in name:
            raise self._error("has no usable path")
        return name

    def _error(self, problem: str) -> InvalidParams:
        line = self.lines[self._at][:200]
        return InvalidParams(f"Line {self._at + 1} of `patch` {problem}:\n{line}")


def _without_prefixes(old: str, new: str) -> tuple[str | None, str | None]:
    """Drop git's `a/` and `b/`. None stands for no file."""
    has_prefixes = old.startswith(("a/", _NO_FILE)) and new.startswith(("b/", _NO_FILE))
    cut = 2 if has_prefixes else 0
    return None if old == _NO_FILE else old[cut:], None if new == _NO_FILE else new[cut:]
