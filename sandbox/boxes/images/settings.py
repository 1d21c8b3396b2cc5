"""What `box.providers.bubblewrap` says about images."""

from typing import Annotated

from msgspec import Meta, field

from sandbox.boxes.layers.ids import DEFAULT_FIRST_ID
from schemas.config import Count, Section


class Registry(Section, frozen=True):
    """How to reach one registry. Without a username, `docker login` or `skopeo login` counts."""

    username: str | None = None
    password: str = ""
    #: Whether plain HTTP, or a certificate that can't be checked, will do.
    insecure: bool = False


class ImageSettings(Section, frozen=True):
    #: The image of boxes that name none. None gives them the host's programs.
    image: str | None = None
    #: Patterns for the images that sessions may pull.
    images: tuple[str, ...] = ()
    registries: dict[str, Registry] = field(default_factory=dict)
    #: The most that one image may take, as it is downloaded or once it is unpacked.
    max_image_mb: Count = 32_768
    #: The room for all that sessions have pulled. It is at most half the disk.
    image_cache_mb: Count = 102_400
    #: The first of 131,072 unused ids for boxes from images, when the gateway is root.
    first_id: Annotated[int, Meta(ge=65_536, le=2**32 - 2**17)] = DEFAULT_FIRST_ID
