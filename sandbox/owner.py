"""The owner of a session, which decides what stored data the session reaches."""

import hashlib
import json
import secrets
from typing import Annotated

from msgspec import Meta, Struct

from schemas.errors import NotPermitted

MAIN_TOKEN_NAME = "main"

OwnerName = Annotated[str, Meta(min_length=1, max_length=256)]


class Owner(Struct, frozen=True):
    """A token, or a name under that token. Two owners are the same only if they are equal.

    Whatever outlives a session is stored under its owner's `key`, after `require_storage`.
    """

    #: The token's name in the configuration, never its secret.
    token: str
    name: str | None = None
    #: Made for a ticket that named no owner. No later session can have this owner.
    anonymous: bool = False

    @classmethod
    def new_anonymous(cls, token: str) -> "Owner":
        return cls(token, secrets.token_hex(16), anonymous=True)

    @property
    def visible_name(self) -> str | None:
        """The name that its ticket gave it, if any."""
        return None if self.anonymous else self.name

    @property
    def key(self) -> str:
        """32 lower-case hex digits that stand for this owner in a path, a URL or a table.

        A digest is safe whatever the names hold, and on filesystems that ignore case or
        normalize Unicode. Stored data is found by it, so it must never change.
        """
        identity = json.dumps([self.token, self.name, self.anonymous])
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def require_storage(self, alternative: str = "") -> None:
        """Raise NotPermitted if nobody could reach what this owner stores after its session.

        Args:
            alternative: A sentence that tells the caller what it can do instead.
        """
        if self.anonymous:
            raise NotPermitted(
                "This session can't store anything that outlives it, because its ticket was "
                f"created without `owner` or `inherit_owner`. {alternative}".rstrip()
            )


MAIN_OWNER = Owner(MAIN_TOKEN_NAME)
