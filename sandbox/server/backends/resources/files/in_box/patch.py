"""Applying a patch to files: to all of them, or to none. It is done in a fork."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress

from sandbox.in_box import ON_GATEWAY, OverLimit, Record, ToolError, files, forked
from sandbox.in_box.replacement import Replacement, hidden_name

from . import edit, listing
from .hunks import apply_hunks
from .patch_format import Change, parse
from .text_file import TextFile

if ON_GATEWAY:
    from typing import Literal

    Outcome = Literal["added", "changed", "deleted"]

#: Each holds a descriptor until all are written.
MAX_FILES = 500


class PatchedFile(Record):
    path: str
    change: Outcome


class Patched(Record):
    files: list[PatchedFile]


class _File:
    """A file that the patch touches, as it was and as it is to be. No file has None for content."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.old: bytes | None = None
        self.mode: int | None = None
        self.mark, self.encoding, self.is_binary, self.cr_ends_lines = b"", "utf-8", False, False
        if os.path.exists(path):
            with TextFile(path) as file:
                if file.size > edit.MAX_BYTES:
                    raise OverLimit(f"{path} is over a patch's limit of {edit.MAX_BYTES >> 20} MB.")
                self.old, self.status = file.mark + file.body(), file.status
            self.mark, self.encoding = file.mark, file.encoding
            self.is_binary, self.cr_ends_lines = file.is_binary, file.ends_lines_with_cr
        self.new = self.old

    def patched(self, change: Change) -> bytes:
        """Its content with a change's hunks applied."""
        # Git copies a file as it was before the patch.
        content = (self.old if change.is_copy else self.new) or b""
        if not change.hunks:
            return content
        if self.is_binary and content:
            raise ToolError(f"{self.path} is not text, so no file was changed.")
        lines = [line for hunk in change.hunks for line in hunk.lines]
        # To diff and git, a byte order mark is part of the first line.
        spells_mark = any(line[1:2] == "\ufeff" for line in lines)
        mark = self.mark if content.startswith(self.mark) and not spells_mark else b""
        body = content[len(mark) :]
        if not "".join(lines).isascii() and not edit.is_valid(body, self.encoding):
            raise ToolError(f"{self.path} is not {self.encoding}. Use file:edit, with `encoding`.")
        text, errors = edit.decode_reversibly(body, self.encoding, self.path)
        text = apply_hunks(text, change, self.path, self.cr_ends_lines)
        return mark + text.encode(self.encoding, errors)


class _Plan:
    """The files' new contents, worked out in memory before anything is written."""

    def __init__(self) -> None:
        self.files: dict[str, _File] = {}

    def add(self, change: Change) -> None:
        source, target = change.source, change.target
        if source and target and change.dialect == "diff":
            source = target = target if self._file(target).new is not None else source
            if self._file(source).new is None and not any(h.old_lines() for h in change.hunks):
                source, target = None, change.target  # as `diff -N` writes a new file
        old = self._file(source, follow_link=source == target or change.is_copy) if source else None
        new = self._file(target) if target else None
        if old and (old.old if change.is_copy else old.new) is None:
            raise ToolError(f"There is no {old.path}, so no file was changed.")
        if new and new is not old and new.new is not None:
            raise ToolError(f"{new.path} exists, so no file was changed. Update or delete it.")
        if old and not new and change.hunks and old.patched(change) not in (b"", old.mark):
            raise ToolError(f"{old.path} has lines that the patch doesn't delete.")
        if new:
            new.new = (old or new).patched(change)
            if old and old is not new and old.old is not None:
                new.mode = old.status.st_mode & 0o777
            if change.mode and (old or change.mode & 0o100):  # a new file follows the umask
                new.mode = change.mode
        if old and old is not new and not change.is_copy:
            old.new = None

    def _file(self, name: str, follow_link: bool = True) -> _File:
        path = files.resolve(name)
        if not follow_link and os.path.islink(path):
            raise ToolError(f"{path} is a symbolic link. Move or delete it with the shell.")
        path = os.path.realpath(path)
        if path not in self.files:
            if len(self.files) >= MAX_FILES:
                raise OverLimit(f"A patch may touch {MAX_FILES} files. Use `git apply`.")
            self.files[path] = _File(path)
        return self.files[path]


def apply_patch(text: str) -> Patched:
    plan = _Plan()
    for change in parse(text):
        plan.add(change)
    touched = [file for file in plan.files.values() if file.new != file.old or file.mode]
    forked.ignore_cancelling()
    _write(touched)
    return Patched(
        [PatchedFile(listing.display_path(file.path), _outcome(file)) for file in touched]
    )


def _outcome(file: _File) -> Outcome:
    return "deleted" if file.new is None else "added" if file.old is None else "changed"


def _write(touched: list[_File]) -> None:
    """Write every draft, which is where a full disk shows. Only then put each in its place."""
    set_aside: list[str] = []
    with ExitStack() as undo, ExitStack() as drafts:
        for file in touched:
            if file.old is not None:
                files.require_unchanged(file.status, os.stat(file.path), file.path)
        for file in touched:
            if file.new is None and file.old is not None:
                set_aside.append(hidden_name(os.path.dirname(file.path)))
                os.rename(file.path, set_aside[-1])
                undo.callback(os.rename, set_aside[-1], file.path)
        written = []
        for file in touched:
            if file.new is not None:
                draft = drafts.enter_context(ExitStack())
                draft.enter_context(Replacement(file.path, file.mode)).write(file.new)
                written.append((file, draft))
        for file, draft in written:
            undo.callback(_remove_folders, _missing_folders(file.path))
            draft.close()
            undo.callback(_restore, file)
        undo.pop_all()
    for path in set_aside:
        os.unlink(path)


def _missing_folders(path: str) -> list[str]:
    """Those that writing a file will make, deepest first."""
    missing = []
    while not os.path.exists(path := os.path.dirname(path)):
        missing.append(path)
    return missing


def _remove_folders(paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):  # it was never made, or a program has put something in it
            os.rmdir(path)


def _restore(file: _File) -> None:
    if file.old is None:
        os.unlink(file.path)
    else:
        with Replacement(file.path, file.status.st_mode & 0o777) as replacement:
            replacement.write(file.old)
