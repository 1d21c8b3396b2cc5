"""Replacing a file's content in one step."""

from __future__ import annotations

import errno
import os
import stat

from sandbox.boxes.supervisor import gauges

_OWN_DESCRIPTORS = "/proc/self/fd"
#: The flag that opens a file with no name, where such a file can be given one later.
_UNNAMED = getattr(os, "O_TMPFILE", 0) if os.path.isdir(_OWN_DESCRIPTORS) else 0
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

#: What `_find_own_root` returned. It isn't asked on import, which may come before there is a box.
_own_root: list[bytes | None] = []


class Replacement:
    """New content for a path: all of it once the block ends well, and otherwise none.

    Mode and owner are kept, a symbolic link is written through, and missing directories are made.
    A `mode` is given to the file instead, and lets a read-only one be replaced.

    Until then the content is a draft with no name, which no program sees and which the kernel frees
    even if we are killed. On a filesystem that has no such files, it has a hidden name.
    """

    def __init__(self, path: str, mode: int | None = None) -> None:
        if path.endswith("/"):
            require_regular(stat.S_IFDIR, path)
        self.path = os.path.realpath(path)
        #: How many bytes have been written.
        self.size = 0
        self._mode = mode
        self._name: str | None = None
        old = self._check_target()
        directory = os.path.dirname(self.path)
        while not old and not os.path.exists(directory):  # the rest are made only at the end
            directory = os.path.dirname(directory)
        try:
            self.fd = self._open_draft(directory, 0o600 if old or mode is not None else 0o666)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        finally:
            os.close(self.fd)
            if self._name:
                try:  # noqa: SIM105 (contextlib is a heavy import)
                    os.unlink(self._name)
                except FileNotFoundError:
                    pass

    def write(self, data: bytes) -> None:
        gauges.require_disk_room(self.path)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.fd, rest) :]
        self.size += len(data)

    def _check_target(self) -> os.stat_result | None:
        """Return the status of the file to replace, if there is one. Raises if it may not be."""
        try:
            old = os.stat(self.path)
        except FileNotFoundError:
            return None
        require_regular(old.st_mode, self.path)
        if self._mode is None and not os.access(self.path, os.W_OK):  # renaming would not ask
            raise OSError(errno.EACCES, _why_unwritable(self.path, old), self.path)
        return old

    def _open_draft(self, directory: str, mode: int) -> int:
        if _UNNAMED:
            try:
                return os.open(directory, _UNNAMED | os.O_RDWR, mode)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                    raise
        self._name = hidden_name(directory)
        return os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)

    def _commit(self) -> None:
        old = self._check_target()  # afresh, as an upload may take long
        directory = os.path.dirname(self.path)
        if not old:
            os.makedirs(directory, exist_ok=True)
        if self._name:
            os.close(os.dup(self.fd))  # NFS reports a failed write only when a file is closed
        else:
            self._name = hidden_name(directory)
            # Only with a `dir_fd`, which an absolute path ignores, does Python follow the link.
            os.link(f"{_OWN_DESCRIPTORS}/{self.fd}", self._name, src_dir_fd=self.fd)
        if old:
            self._copy_attributes(old)
        if self._mode is not None:
            os.fchmod(self.fd, self._mode)
        # A rename over a file makes ext4 write the new one out, against a crash of the host. That
        # takes 50 times as long as a swap, and is of no use for files that end with the box.
        if old and _is_on_own_root(self.fd) and _exchange(self.path, self._name):
            return  # the old file has the draft's name now, and is deleted as a draft is
        os.replace(self._name, self.path)
        self._name = None

    def _copy_attributes(self, old: os.stat_result) -> None:
        new = os.fstat(self.fd)
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            try:  # noqa: SIM105 (contextlib is a heavy import)
                os.fchown(self.fd, old.st_uid, old.st_gid)
            except OSError:
                pass  # only root may give a file away
        os.fchmod(self.fd, stat.S_IMODE(old.st_mode))
        # Python and pytest run their cached copy of a source with the same size and second.
        second = int(old.st_mtime)
        if self.path.endswith(".py") and new.st_size == old.st_size and int(new.st_mtime) <= second:
            os.utime(self.fd, (new.st_atime, second + 1))


def hidden_name(directory: str) -> str:
    return os.path.join(directory, f".towline-{os.urandom(6).hex()}")


def require_regular(mode: int, path: str) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)


def _why_unwritable(path: str, status: os.stat_result) -> str:
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return "The file is on a read-only mount"
    if status.st_uid != os.geteuid():
        return "The file belongs to another user, who doesn't let this box's user write to it"
    return "The file is read-only"


def _is_on_own_root(fd: int) -> bool:
    """Whether a file is on the root of a box that has its own, and not in a mounted folder."""
    if not _own_root:
        _own_root.append(_find_own_root())
    return _own_root != [None] and _own_root == [_mount_of(fd)]


def _mount_of(fd: int) -> bytes | None:
    info = os.open(f"/proc/self/fdinfo/{fd}", os.O_RDONLY)
    try:
        words = os.read(info, 4096).split()
    finally:
        os.close(info)
    return words[words.index(b"mnt_id:") + 1] if b"mnt_id:" in words else None


def _find_own_root() -> bytes | None:
    """The mount of `/`, if it is the box's own. It is so where the supervisor is process 1."""
    if os.getpid() != 1 or not _UNNAMED:
        return None
    root = os.open("/", os.O_PATH)
    try:
        return _mount_of(root)
    except OSError:
        return None
    finally:
        os.close(root)


def _exchange(target: str, draft: str) -> bool:
    """Swap two names in one step, and return whether that could be done here.

    In this order, the last that a watcher of the folder hears of `target` is that it has arrived.
    """
    try:
        import ctypes

        renameat2 = ctypes.pythonapi.renameat2  # which finds all that the process has loaded
    except (ImportError, AttributeError):
        return False
    names = os.fsencode(target), os.fsencode(draft)
    return not renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE)
