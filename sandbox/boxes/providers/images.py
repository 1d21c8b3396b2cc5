"""Which image a session may have, for providers whose boxes start from one."""

from collections.abc import Sequence

from schemas.errors import NotPermitted

_LISTED = 20


def chosen_image(wanted: str | None, default: str, others: Sequence[str], provider: str) -> str:
    if not wanted or wanted == default or wanted in others:
        return wanted or default
    offered = list(dict.fromkeys((default, *others)))
    choices = ", ".join(offered[:_LISTED]) + (", …" if len(offered) > _LISTED else "")
    raise NotPermitted(
        f"The image {wanted[:200]!r} is not in box.providers.{provider}.images. "
        f"Choose from: {choices}."
    )
