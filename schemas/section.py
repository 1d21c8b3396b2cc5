"""What all sections of the configuration have in common."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
#: How long a tool may be asked to wait: up to a week.
Timeout = Annotated[float, Meta(gt=0, le=604_800)]


class Section(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A section of config.json. A key that it doesn't declare is a mistake."""
