"""The box's users, and acting as one.

A supervisor that starts as root acts as the session's user in all that it does, and keeps root only
as its saved id. So that user can't trace it, and it can still start a program as any other. Its
children give the saved id up.
"""

from __future__ import annotations

import os

from schemas.errors import InvalidParams, NotPermitted

_LARGEST_ID = 2**31 - 1


class User:
    """A user, as Docker's USER names one: a name or a number, with an optional `:group`."""

    def __init__(self, spec: str) -> None:
        self.spec = spec
        name, _, group = spec.partition(":")
        groups = _entries("/etc/group", 4)
        entry = _look_up(name, _entries("/etc/passwd", 6), "user")
        self.name, self.uid = (entry[0], int(entry[2])) if entry else (name, int(name))
        if group:
            group_entry = _look_up(group, groups, "group")
            self.gid = int(group_entry[2] if group_entry else group)
        else:
            self.gid = int(entry[3]) if entry and _is_id(entry[3]) else 0
        others = [int(each[2]) for each in groups if self.name in each[3].split(",")]
        self.groups = [self.gid] if group else [self.gid, *others]
        #: None unless it has one of its own. That of a system user is often missing, or root's.
        self.home = entry[5] if entry and _owner_of(entry[5]) == self.uid else None
        #: Whether this process acts as that user already.
        self.is_current = self.uid == os.geteuid() and (not group or self.gid == os.getegid())

    def assume(self, *, keep_root: bool = False) -> None:
        """Give this process the user's ids. Raises NotPermitted if it may not have them."""
        try:
            os.setgroups(self.groups)
            os.setresgid(self.gid, self.gid, self.gid)
            os.setresuid(self.uid, self.uid, 0 if keep_root else self.uid)
        except OSError:
            raise refusal(self) from None


#: Whom the supervisor acts as, unless that is who it started as.
acting: User | None = None


def act_as(user: User) -> None:
    """Have the supervisor act as a user from now on."""
    global acting
    if not user.is_current:
        user.assume(keep_root=True)
        acting = user


def regain_root() -> None:
    """Undo `act_as`, in a fork that is about to `assume` a user for good."""
    if acting:
        os.setresuid(0, 0, 0)


class AsRoot:
    """A block in which the supervisor has the rights that it started with. It must not await."""

    def __enter__(self) -> None:
        self._ids = os.getresuid()
        regain_root()

    def __exit__(self, *_: object) -> None:
        if acting:
            os.setresuid(*self._ids)


def refusal(user: User) -> NotPermitted:
    return NotPermitted(
        f"This box can't act as the user {user.spec!r}. That takes a bubblewrap box from an image, "
        "or a container that runs as root with the capabilities SETUID, SETGID and KILL."
    )


def _is_id(word: str) -> bool:
    return word.isascii() and word.isdigit() and int(word) <= _LARGEST_ID


def _entries(path: str, fields: int) -> list[list[str]]:
    """The lines of /etc/passwd or /etc/group. `pwd` would load an image's libraries into ours."""
    try:
        with open(path, "rb") as file:
            lines = os.fsdecode(file.read()).splitlines()
    except FileNotFoundError:
        return []
    entries = [line.split(":") for line in lines]
    return [entry for entry in entries if len(entry) >= fields and _is_id(entry[2])]


def _look_up(name: str, entries: list[list[str]], kind: str) -> list[str] | None:
    """Find an entry by its name or its number. Only a number needs none."""
    for entry in entries:
        if name == entry[2 if _is_id(name) else 0]:
            return entry
    if not _is_id(name):
        raise InvalidParams(f"The box has no {kind} named {name!r}.")
    return None


def _owner_of(path: str) -> int | None:
    try:
        return os.stat(path).st_uid
    except OSError:
        return None
