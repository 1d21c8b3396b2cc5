"""A build's context: the local files that COPY may read. Every method here blocks."""

import hashlib
import io
import os
import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .syntax import BuildFailed

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_CHUNK_BYTES = 1024 * 1024


class Context:
    """A folder, without what its .dockerignore leaves out."""

    def __init__(self, folder: Path, dockerfile: Path) -> None:
        self._folder = folder.resolve()
        #: Each pattern, and whether it brings files back. The last that matches decides.
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        candidates = Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore"
        if file := next(filter(Path.is_file, candidates), None):
            for line in map(str.strip, file.read_text("utf-8-sig").splitlines()):
                if line and not line.startswith("#"):
                    self._rules.append((_compile(line.removeprefix("!")), line.startswith("!")))

    def find(self, source: str) -> list[Path]:
        """The files and folders that one source of a COPY names."""
        pattern = _relative(source).replace("[^", "[!")  # Docker's "none of", and Python's
        found = sorted(self._folder.glob(pattern)) if pattern else [self._folder]
        found = [path for path in found if path.exists() and any(self._walk(path))]
        for path in found:
            if not path.resolve().is_relative_to(self._folder):
                raise BuildFailed(f"{source} is a link that leads out of the build's context.")
        if not found and not set(source) & set("*?["):
            raise BuildFailed(f"There is no {source} in {self._folder}, or .dockerignore lists it.")
        return found

    def digest(self, sources: Iterable[str]) -> str:
        """A hash of the names, modes and contents of what these sources name."""
        digest = hashlib.sha256()
        for top in (path for source in sources for path in self.find(source)):
            for path in self._walk(top):
                is_link = path != top and path.is_symlink()
                status, link = (path.lstat(), os.readlink(path)) if is_link else (path.stat(), "")
                size = status.st_size if not is_link and path.is_file() else 0
                digest.update(ascii((self._name(path), status.st_mode, link, size)).encode())
                if size:
                    with path.open("rb") as file:
                        while chunk := file.read(_CHUNK_BYTES):
                            digest.update(chunk)
        return digest.hexdigest()

    def pack(self, folder: Path) -> bytes:
        """A tar of what is in a folder."""
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
            for path in self._walk(folder):
                if path != folder:
                    tar.add(path, path.relative_to(folder).as_posix(), recursive=False)
        return buffer.getvalue()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _walk(self, path: Path, *, is_top: bool = True) -> Iterator[Path]:
        """A path and all below it that isn't ignored. Only a link at the top is followed."""
        name = self._name(path)
        verdicts = [is_kept for pattern, is_kept in self._rules if pattern.fullmatch(name)]
        is_kept = path == self._folder or not verdicts or verdicts[-1]
        if is_kept:
            yield path
        may_hold_kept = is_kept or any(brings_back for _, brings_back in self._rules)
        if may_hold_kept and path.is_dir() and (is_top or not path.is_symlink()):
            for child in sorted(path.iterdir()):
                yield from self._walk(child, is_top=False)


def _relative(path: str) -> str:
    """A path from the context's top, which `..` can't leave."""
    return posixpath.normpath(f"/{path}").lstrip("/")


def _compile(pattern: str) -> re.Pattern[str]:
    """What matches the paths that a line of a .dockerignore names, and all below them."""
    pieces = re.findall(r"\*\*/?|\[[^\]]+\]|\\.|.", _relative(pattern.strip()))
    regex = "".join(
        piece if piece[0] == "[" and piece[1:] else _WILDCARDS.get(piece, re.escape(piece[-1]))
        for piece in pieces
    )
    return re.compile(f"{regex}(/.*)?", re.S)
