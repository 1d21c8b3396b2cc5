"""A program that unpacks a layer's tar for overlayfs. It runs as root over the ids of boxes.

Usage: unpack.py DIRECTORY OFFSET COUNT XATTR_PREFIX MAX_BYTES MIN_FREE_BYTES < TAR

It prints the digest of the uncompressed tar, and the bytes that it takes on disk. The tar is not
to be trusted, so the directory becomes our root first: no name or link can then lead out of it.
"""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import resource
import shutil
import stat
import subprocess
import sys
import tarfile
from contextlib import suppress
from typing import IO, Any

_MB = 1024 * 1024
_BLOCK = 4096
#: tarfile keeps a whole extended header in memory, however long it claims to be.
_MEMORY = 1024 * _MB
_BYTES_BETWEEN_CHECKS = 4 * _MB
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_NOBODY = 65534
_XATTR_HEADER = "SCHILY.xattr."


class TooLarge(Exception):
    """A limit was met. The message is the name of its setting."""


class DigestingReader(io.RawIOBase):
    """Passes a stream on, up to a limit, and takes its digest."""

    def __init__(self, source: IO[bytes], max_bytes: int) -> None:
        self.digest = hashlib.sha256()
        self._source, self._left = source, max_bytes

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(size)
        self.digest.update(data)
        self._left -= len(data)
        if self._left < 0:
            raise TooLarge("max_image_mb")
        return data


class Unpacker:
    """Writes the members of a tar below the root directory."""

    def __init__(
        self, offset: int, count: int, xattr_prefix: str, max_bytes: int, min_free: int
    ) -> None:
        self.size = 0
        self._offset, self._count, self._opaque = offset, count, f"{xattr_prefix}opaque"
        self._max_bytes, self._min_free = max_bytes, min_free
        self._next_check = 0

    def unpack(self, tar: tarfile.TarFile) -> None:
        dates = {}
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            path = _absolute(member.name)
            parent, name = os.path.split(path)
            # No device is made: the box has its own /dev, and 0:0 would be a whiteout.
            if not name or member.ischr() or member.isblk():
                continue
            self._charge(_BLOCK)
            self._make_parents(parent)
            if name == _OPAQUE:
                os.setxattr(parent, self._opaque, b"y")
            elif name.startswith(_WHITEOUT):
                self._white_out(parent, name.removeprefix(_WHITEOUT))
            else:
                self._make(path, member, tar)
                if member.isdir():
                    dates[path] = member.mtime
        for path, date in dates.items():  # last, as filling a directory changes its date
            with suppress(FileNotFoundError, NotADirectoryError):
                _set_date(path, date)

    def _make(self, path: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        old = _kind(path)
        if old == stat.S_IFDIR and not member.isdir():
            shutil.rmtree(path)
        elif old not in (None, stat.S_IFDIR):
            os.unlink(path)
        if member.islnk():
            os.link(_absolute(member.linkname), path, follow_symlinks=False)
            return
        if member.isdir():
            if old != stat.S_IFDIR:
                self._make_directory(path, hides_lower=old == stat.S_IFCHR)
        elif member.issym():
            os.symlink(member.linkname, path)
        elif member.isfifo():
            os.mkfifo(path)
        else:
            with open(path, "xb") as file:
                content = tar.extractfile(member)
                while content and (data := content.read(_MB)):
                    self._charge(len(data))
                    file.write(data)
        self._set_attributes(path, member)

    def _set_attributes(self, path: str, member: tarfile.TarInfo) -> None:
        uid, gid = self._mapped(member.uid), self._mapped(member.gid)
        os.lchown(path, self._offset + uid, self._offset + gid)
        if not member.issym():
            is_exact = (uid, gid) == (member.uid, member.gid)
            os.chmod(path, member.mode & (0o7777 if is_exact else 0o1777))
        for header, value in member.pax_headers.items():
            # Others would steer overlayfs, or grant capabilities that no box has.
            name = header.removeprefix(_XATTR_HEADER)
            if name.startswith("user.") and not name.startswith("user.overlay."):
                self._charge(len(value))
                with suppress(OSError):
                    os.setxattr(path, name, os.fsencode(value), follow_symlinks=False)
        _set_date(path, member.mtime)

    def _white_out(self, parent: str, name: str) -> None:
        """Hide what lower layers have of this name. What this layer has stays."""
        if name in ("", ".", ".."):
            raise ValueError(f"{parent} has a whiteout of no file")
        path = os.path.join(parent, name)
        if (kind := _kind(path)) is None:
            os.mknod(path, stat.S_IFCHR, 0)
        elif kind == stat.S_IFDIR:
            os.setxattr(path, self._opaque, b"y")

    def _make_parents(self, path: str) -> None:
        missing = []
        while not os.path.isdir(path):
            missing.append(path)
            path = os.path.dirname(path)
        for path in reversed(missing):
            self._charge(_BLOCK)
            if was_deleted := _kind(path) == stat.S_IFCHR:
                os.unlink(path)
            self._make_directory(path, hides_lower=was_deleted)
            os.chown(path, self._offset, self._offset)

    def _make_directory(self, path: str, *, hides_lower: bool) -> None:
        os.mkdir(path, 0o755)
        if hides_lower:
            os.setxattr(path, self._opaque, b"y")

    def _mapped(self, number: int) -> int:
        if 0 <= number < self._count:
            return number
        return _NOBODY if self._count > _NOBODY else 0

    def _charge(self, size: int) -> None:
        self.size += size
        if self.size > self._max_bytes:
            raise TooLarge("max_image_mb")
        if self.size >= self._next_check:
            self._next_check = self.size + _BYTES_BETWEEN_CHECKS
            disk = os.statvfs("/")
            free_files = disk.f_favail if disk.f_files else sys.maxsize
            if min(disk.f_bavail * disk.f_frsize, free_files * _BLOCK) < self._min_free:
                raise TooLarge("reserve_mb")


def main(directory: str, offset: str, count: str, xattr_prefix: str, *limits: str) -> None:
    max_bytes, min_free = map(int, limits)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    reader = DigestingReader(_uncompressed_input(), max_bytes)
    unpacker = Unpacker(int(offset), int(count), xattr_prefix, max_bytes, min_free)
    os.umask(0)
    os.mkdir(directory, 0o755)
    sys.path.clear()  # or a late import would run the layer's code
    os.chroot(directory)
    os.chdir("/")
    with tarfile.open(fileobj=reader, mode="r|", bufsize=tarfile.BLOCKSIZE * 128) as tar:
        unpacker.unpack(tar)
        while tar.fileobj and (data := tar.fileobj.read(_MB)):
            if data.strip(b"\0"):  # tarfile takes a damaged header for the end
                raise ValueError("it is damaged")
    print(f"sha256:{reader.digest.hexdigest()}", unpacker.size)


def _uncompressed_input() -> IO[bytes]:
    start = os.pread(0, 10, 0)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        if not shutil.which("zstd"):
            raise OSError("it is compressed with zstd. Install the system package zstd")
        output = subprocess.Popen(["zstd", "-dcq"], stdout=subprocess.PIPE).stdout
        assert output
        return output
    openers: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
    opener = next((openers[magic] for magic in openers if start.startswith(magic)), None)
    stream: IO[bytes] = opener(sys.stdin.buffer) if opener else sys.stdin.buffer
    return stream


def _absolute(name: str) -> str:
    return os.path.normpath("/" + name.lstrip("/"))


def _kind(path: str) -> int | None:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except FileNotFoundError:
        return None


def _set_date(path: str, date: float) -> None:
    with suppress(OverflowError, ValueError):
        os.utime(path, (date, date), follow_symlinks=False)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(str(error) or type(error).__name__)
