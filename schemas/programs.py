"""What a program is started with, as a caller may write it."""

from typing import Annotated

from msgspec import Meta

#: A name or a number, with an optional `:group`.
UserName = Annotated[str, Meta(max_length=256, pattern=r"^[^\x00:]+(:[^\x00:]+)?$")]
PathName = Annotated[str, Meta(min_length=1, max_length=4095, pattern=r"^[^\x00]*$")]
#: Linux passes a program no longer string.
Argument = Annotated[str, Meta(max_length=131_071, pattern=r"^[^\x00]*$")]
Environment = Annotated[
    dict[Annotated[str, Meta(max_length=1024, pattern=r"^[^\x00=]+$")], Argument],
    Meta(max_length=1024),
]
