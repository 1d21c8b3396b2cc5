"""What the frameworks' adapters share: running programs and moving files, as any user of a box.

Files move through `sh`, `cat` and `tar`, as `upload` and `download` act only as the session's user.
"""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import InvalidParams, NotPermitted
from ..programs import Completed, ExecOptions
from ..session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it from Python 3.11

#: What comes out of a box is held in memory.
MAX_TRANSFER_BYTES = 2 * 1024**3
CANNOT_START = 126

#: Root must not run a `cat` that the agent has put on the PATH, and errors must be in English.
_SCRIPT_ENV = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LC_ALL": "C",
}
_ERRNOS = {
    "No such file or directory": errno.ENOENT,
    "Permission denied": errno.EACCES,
    "Read-only file system": errno.EACCES,  # so that it too is a PermissionError
    "Is a directory": errno.EISDIR,
    "Not a directory": errno.ENOTDIR,
    "File exists": errno.ENOTDIR,  # what `mkdir -p` says of a parent that is a file
    "No space left on device": errno.ENOSPC,
}
_USER_REFUSALS = ("The box has no user", "The box has no group", "This box can't act as the user")
#: A pipe or a device might never end.
_READ = """
if [ -d "$1" ]; then echo Is a directory >&2; exit 1; fi
if [ -e "$1" ] && [ ! -f "$1" ]; then echo Not a regular file >&2; exit 1; fi
exec head -c "$2" -- "$1"
"""
_WRITE = """
if [ -p "$1" ]; then echo Not a regular file >&2; exit 1; fi
mkdir -p -- "$2" && cat > "$1" && { [ -z "$3" ] || chmod "$3" -- "$1"; }
"""


class Unsupported(ValueError):
    """A task asks for something that a box can't give. The message names it."""


class UserRefused(InvalidParams):
    """The box has no such user, or can't change to it."""


async def run(
    session: Session, command: Sequence[str], **options: Unpack[ExecOptions]
) -> Completed:
    """Like `session.exec`, but a bad `cwd` or argument is a result, for a model to read."""
    try:
        return await session.exec(command, **options)
    except (InvalidParams, NotPermitted) as error:
        if str(error).startswith(_USER_REFUSALS):
            raise UserRefused(*error.args) from None
        if isinstance(error, NotPermitted):
            raise
        return Completed(b"", f"{error}\n".encode(), CANNOT_START, False, False, None)


def text(output: bytes) -> str:
    return output.decode(errors="replace")


async def script(
    session: Session,
    source: str,
    path: str,
    *arguments: str,
    user: str | None = None,
    stdin: bytes = b"",
    limit: int = MAX_TRANSFER_BYTES,
) -> bytes:
    """Return what a script prints, which gets `path` as $1. A failure is an OSError for `path`."""
    command = ["/bin/sh", "-c", source, "sh", path, *arguments]
    done = await run(session, command, env=_SCRIPT_ENV, user=user, stdin=stdin, max_output=limit)
    if done.truncated:
        raise OSError(errno.EFBIG, f"It is larger than {limit:,} bytes", path)
    if done.exit_code:
        complaint = text(done.stderr).strip()
        cause = complaint.rpartition(": ")[2]
        raise OSError(_ERRNOS.get(cause, errno.EIO), cause if cause in _ERRNOS else complaint, path)
    return done.stdout


async def read_file(
    session: Session, path: str, *, user: str | None = None, limit: int = MAX_TRANSFER_BYTES
) -> bytes:
    """Return a file's bytes. One that has more than `limit` is an OSError with EFBIG."""
    path = "./-" if path == "-" else path  # which `head` would take for its input
    return await script(session, _READ, path, str(limit + 1), user=user, limit=limit)


async def write_file(
    session: Session, path: str, data: bytes, *, user: str | None = None, mode: int | None = None
) -> None:
    """Write a file, and make the folders above it."""
    parent, octal = posixpath.dirname(path) or ".", "" if mode is None else f"{mode & 0o7777:o}"
    await script(session, _WRITE, path, parent, octal, user=user, stdin=data)


async def pack(session: Session, folder: str) -> bytes:
    """Return a tar of all that is in a folder, as root reads it."""
    # With status 1, GNU tar says that a file changed meanwhile, as a log may.
    return await script(
        session, 'tar -cf - -C "$1" . || [ $? = 1 -a -d "$1" ]', folder, user="root"
    )


async def unpack(session: Session, archive: bytes, folder: str, *, keep_owners: bool) -> None:
    """Add a tar's contents to a folder, as root. A link to a folder, such as /bin, stays one."""
    owners = "--numeric-owner" if keep_owners else "--no-same-owner"
    source = 'mkdir -p -- "$1" && tar -xhf - "$2" -C "$1"'
    await script(session, source, folder, owners, user="root", stdin=archive)
