"""The host's user and group ids that stand for the users in boxes, and the rights over their files.

| The gateway is           | Root in a box is | Other users are            |
|--------------------------|------------------|----------------------------|
| root                     | `first_id`       | the 65,535 ids after it    |
| a user in /etc/subuid    | that user        | that user's subordinate ids|
| any other user           | that user        | absent                     |
"""

import json
import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from sandbox.boxes.linux.launcher import can_stage
from sandbox.boxes.linux.local_process import find_program
from sandbox.in_box import SYSTEM_PATH
from schemas.errors import Unavailable

ID_COUNT = 65536
#: Above the ranges that useradd and systemd hand out.
DEFAULT_FIRST_ID = 2_000_000_000

#: Lines of a uid_map or gid_map: the first id inside, the first outside, and how many.
IdMap = list[tuple[int, int, int]]

_SUBORDINATE_CURE = (
    "Install the system package uidmap, run `sudo usermod --add-subuids 100000-165535 "
    "--add-subgids 100000-165535 $USER` with a range that nobody has, and restart."
)


class IdRange:
    """The ids of boxes on this host. Making one blocks, and `close` releases it.

    Args:
        first_id: Where the range begins if we are root.
    """

    def __init__(self, bwrap: str, first_id: int = DEFAULT_FIRST_ID) -> None:
        is_root = os.geteuid() == 0
        #: What to put before a command, so that it is root over the files of boxes and may mount.
        self.prefix: list[str] = []
        #: How such a command sees the uid and gid 0 of an image. Other ids follow on.
        self.offset = first_id if is_root else 0
        #: How many ids an image has.
        self.count = ID_COUNT
        #: The host's uid and gid that stand for id 1. Stored files are of no use with others.
        self.host_ids = (first_id + 1, first_id + 1)
        #: Whether overlays are mounted by the host's root, and so can rename directories.
        self.is_privileged = is_root and can_stage()
        #: Why an image has no user but root, and the cure.
        self.limitation: str | None = None
        #: Why no box can be started on layers.
        self.problem: str | None = None
        self._namespace: int | None = None
        try:
            if not is_root:
                self._use_subordinate_ids(bwrap)
            elif not self.is_privileged:  # as in a container, where only a namespace may mount
                self._hold_namespace(bwrap, _identity("uid"), _identity("gid"))
        except Unavailable as error:
            self.problem = str(error)

    @property
    def xattr_prefix(self) -> str:
        """How the names of overlayfs's own attributes begin."""
        return "trusted.overlay." if self.is_privileged else "user.overlay."

    @property
    def image_map(self) -> IdMap:
        """The uid_map and gid_map of a box from an image, for a command behind `prefix`."""
        if self.offset or self.count == 1:
            return [(0, self.offset, self.count)]
        return [(0, 0, 1), (1, 1, self.count - 1)]  # a line can't span two of the parent's

    def close(self) -> None:
        if self._namespace is not None:
            os.close(self._namespace)

    def _use_subordinate_ids(self, bwrap: str) -> None:
        uid, gid = (0, os.geteuid(), 1), (0, os.getegid(), 1)
        try:
            (first_uid, uids), (first_gid, gids) = _subordinate("subuid"), _subordinate("subgid")
            others = min(uids, gids, ID_COUNT - 1)
            self._hold_namespace(
                bwrap, [uid, (1, first_uid, others)], [gid, (1, first_gid, others)]
            )
            self.count, self.host_ids = others + 1, (first_uid, first_gid)
        except Unavailable as error:
            self.count, self.host_ids = 1, (0, 0)
            self.limitation = f"{error} {_SUBORDINATE_CURE}"
            self._hold_namespace(bwrap, [uid], [gid])

    def _hold_namespace(self, bwrap: str, uids: IdMap, gids: IdMap) -> None:
        """Make a user namespace, and point `prefix` at it. Ubuntu lets only bubblewrap make one."""
        nsenter = find_program("nsenter", "util-linux", SYSTEM_PATH)
        pause = ["--userns-block-fd", "0", "--info-fd", "1"]
        with subprocess.Popen(
            [bwrap, "--unshare-user", *pause, "--ro-bind", "/", "/", "true"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={"PATH": SYSTEM_PATH},
        ) as holder:
            assert holder.stdout
            answer = ""
            while not answer.endswith("}\n") and (line := holder.stdout.readline()):
                answer += line
            try:
                pid = json.loads(answer)["child-pid"]
                _write_map(pid, "uid", uids)
                _write_map(pid, "gid", gids)
                self._namespace = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
            except (ValueError, OSError) as error:
                cause = error if isinstance(error, OSError) else answer.strip()
                raise Unavailable(f"A user namespace could not be made: {cause}.") from None
        namespace = f"/proc/{os.getpid()}/fd/{self._namespace}"
        self.prefix = [nsenter, f"--user={namespace}", "--preserve-credentials"]


def format_map(lines: IdMap) -> str:
    return "".join(f"{inside} {outside} {count}\n" for inside, outside, count in lines)


def _subordinate(name: str) -> tuple[int, int]:
    """The first id and the size of our largest range in /etc/subuid or /etc/subgid."""
    us = {str(os.geteuid())}
    with suppress(KeyError):
        us.add(pwd.getpwuid(os.geteuid()).pw_name)
    ranges = []
    with suppress(OSError):
        for line in Path("/etc", name).read_text(errors="replace").splitlines():
            with suppress(ValueError):
                user, first, count = line.split(":")
                if user in us and int(count) > 0:
                    ranges.append((int(first), int(count)))
    if not ranges:
        raise Unavailable(f"The gateway's user has no range in /etc/{name}.")
    return max(ranges, key=lambda found: min(found[1], ID_COUNT - 1))


def _identity(kind: str) -> IdMap:
    """A map that keeps every id which this process can name."""
    lines = map(str.split, Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [(int(first), int(first), int(count)) for first, _, count in lines]


def _write_map(pid: int, kind: str, lines: IdMap) -> None:
    if os.geteuid() == 0:
        Path(f"/proc/{pid}/{kind}_map").write_text(format_map(lines))
    elif len(lines) == 1:
        if kind == "gid":
            Path(f"/proc/{pid}/setgroups").write_text("deny")
        Path(f"/proc/{pid}/{kind}_map").write_text(format_map(lines))
    elif program := shutil.which(f"new{kind}map", path=SYSTEM_PATH):
        command = [program, str(pid), *format_map(lines).split()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{done.stderr.strip()}.")
    else:
        raise Unavailable(f"new{kind}map is not installed.")
