"""The limits on what collections take of a local disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sandbox.owner import MAIN_OWNER, MAIN_TOKEN_NAME, Owner
from schemas.errors import OverLimit

from ...settings import RagSettings

OWNERS_FOLDER = "owners-1"
#: An empty file `TOKEN/OWNER` in here says whose an owner's folder is, which its digest can't.
_TOKENS_FOLDER = "tokens-1"
# Boxes suffer once the reserve is touched, so indexing leaves room for the commits under way.
_MARGIN_BYTES = 256 * 2**20


class DiskQuota:
    """Holds owners and tokens to their limits, and all to the host's reserve. Its methods block."""

    def __init__(self, root: Path, settings: RagSettings, reserve_mb: int) -> None:
        self._root = root
        self._settings = settings
        self._reserve = reserve_mb << 20
        #: By token, each owner's bytes when last measured: a token may have thousands of owners.
        self._sizes: dict[str, dict[str, int]] = {}

    def check(self, owner: Owner, writer: Owner) -> None:
        """Raise OverLimit unless `writer` may add to one of `owner`'s collections."""
        disk = shutil.disk_usage(self._root)
        reserve = min(self._reserve, disk.total // 10)
        if disk.free < reserve + min(reserve, _MARGIN_BYTES):
            raise OverLimit(
                "The disk that holds the collections is nearly down to its reserve "
                "(storage.reserve_mb). Drop a collection with rag:delete, or try again later."
            )
        limit = self._settings.max_owner_mib
        if owner == MAIN_OWNER:
            if writer != MAIN_OWNER:
                shared = (t for t in self._root.glob("*.lance") if self._settings.is_shared(t.stem))
                _require(sum(map(_size, shared)), limit, "The shared collections", "max_owner_mib")
            return
        _require(self._measure(owner.key), limit, "Your collections", "max_owner_mib")
        if owner.token != MAIN_TOKEN_NAME:  # or it could name a new owner whenever one was full
            limit = self._settings.max_token_mib or 10 * limit
            sizes = self._sizes.get(owner.token)
            if sizes is None or sum(sizes.values()) >= limit << 20:  # some may have shrunk since
                owners = self._marker(owner).parent.glob("*")
                sizes = self._sizes[owner.token] = {o.name: self._measure(o.name) for o in owners}
            whose = "The collections of this token's owners"
            _require(sum(sizes.values()), limit, whose, "max_token_mib")

    def record(self, owner: Owner) -> None:
        """Count an owner's folder towards its token's limit, after a write or a drop."""
        if owner.token == MAIN_TOKEN_NAME:
            return
        marker, sizes = self._marker(owner), self._sizes.get(owner.token, {})
        if size := self._measure(owner.key):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
            sizes[owner.key] = size
        else:
            marker.unlink(missing_ok=True)
            sizes.pop(owner.key, None)

    def _marker(self, owner: Owner) -> Path:
        return self._root / _TOKENS_FOLDER / Owner(owner.token).key / owner.key

    def _measure(self, owner_key: str) -> int:
        return _size(self._root / OWNERS_FOLDER / owner_key)


def _require(used: int, limit_mib: int, whose: str, setting: str) -> None:
    if used >= limit_mib << 20:
        raise OverLimit(
            f"{whose} have reached the limit of {limit_mib} MiB ({setting}). "
            "Drop one with rag:delete to index more."
        )


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # maintenance removed it
                total += os.stat(os.path.join(parent, name)).st_size
    return total
