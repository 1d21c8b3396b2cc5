"""Project quotas of XFS and ext4, by which the kernel limits a directory. Every call may block.

A project is in use for as long as it has a file. So deleting a directory releases its project,
and nothing is left to clean up after a killed gateway.
"""

import ctypes
import fcntl
import itertools
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

#: Far above the ids that administrators and container engines hand out.
_FIRST_ID = 2_000_000_000
_LIBC = ctypes.CDLL(None, use_errno=True)

# From linux/quota.h, linux/dqblk_xfs.h and linux/fs.h.
_SYS_QUOTACTL_FD = 443  # from Linux 5.14 on
_Q_GETQUOTA, _Q_SETQUOTA, _Q_XGETQSTAT = 0x800007, 0x800008, 0x5805
_PRJQUOTA = 2
_QIF_LIMITS, _QIF_BLOCK_BYTES = 0b101, 1024
_FS_QUOTA_PDQ_ENFD = 1 << 5
_FS_IOC_FSGETXATTR, _FS_IOC_FSSETXATTR = 0x801C581F, 0x401C5820
_FS_XFLAG_PROJINHERIT = 0x200
_FSXATTR = struct.Struct("I8sI12s")  # flags, other fields, the project, other fields


class _Quota(ctypes.Structure):
    """struct if_dqblk"""

    _fields_ = (
        ("max_blocks", ctypes.c_uint64),
        ("soft_max_blocks", ctypes.c_uint64),
        ("bytes", ctypes.c_uint64),
        ("max_files", ctypes.c_uint64),
        ("soft_max_files", ctypes.c_uint64),
        ("files", ctypes.c_uint64),
        ("grace_times", ctypes.c_uint64 * 2),
        ("valid", ctypes.c_uint32),
    )


class _Status(ctypes.Structure):
    """struct fs_quota_stat"""

    _fields_ = (("version", ctypes.c_int8), ("flags", ctypes.c_uint16), ("_", ctypes.c_byte * 128))


class ProjectQuotas:
    """The project quotas of one filesystem."""

    @classmethod
    def detect(cls, folder: Path) -> Self | None:
        """Return None unless the folder's filesystem enforces them, and we may set them."""
        status = _Status()
        try:
            with _opened(folder) as descriptor:
                _quotactl(descriptor, _Q_XGETQSTAT, 0, status)
                _count_files(descriptor, _FIRST_ID)  # takes CAP_SYS_ADMIN, as setting a limit does
                fcntl.ioctl(descriptor, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size))
        except OSError:
            return None
        return cls() if status.flags & _FS_QUOTA_PDQ_ENFD else None

    def assign(self, directory: Path, size_bytes: int, files: int) -> int:
        """Give an empty directory a project of its own, with these limits. Return the id."""
        blocks = -(-size_bytes // _QIF_BLOCK_BYTES)
        with _opened(directory) as descriptor:
            project = next(id for id in itertools.count(_FIRST_ID) if _claim(descriptor, id))
            quota = _Quota(max_blocks=blocks, max_files=files, valid=_QIF_LIMITS)
            _quotactl(descriptor, _Q_SETQUOTA, project, quota)
        return project


def _claim(directory: int, project: int) -> bool:
    """Join a project if it is unused. Of two gateways that try at once, at most one succeeds."""
    if _count_files(directory, project):
        return False
    attributes = fcntl.ioctl(directory, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size))
    flags, before, _, after = _FSXATTR.unpack(attributes)
    attributes = _FSXATTR.pack(flags | _FS_XFLAG_PROJINHERIT, before, project, after)
    fcntl.ioctl(directory, _FS_IOC_FSSETXATTR, attributes)
    return _count_files(directory, project) <= 1


def _count_files(descriptor: int, project: int) -> int:
    quota = _Quota()
    try:
        _quotactl(descriptor, _Q_GETQUOTA, project, quota)
    except FileNotFoundError:  # XFS has no record of an unused project
        return 0
    return int(quota.files)


def _quotactl(descriptor: int, command: int, project: int, data: ctypes.Structure) -> None:
    numbers = map(ctypes.c_ulong, (_SYS_QUOTACTL_FD, descriptor, command << 8 | _PRJQUOTA, project))
    if _LIBC.syscall(*numbers, ctypes.byref(data)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
