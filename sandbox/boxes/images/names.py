"""Names of images, as Docker spells them, and the patterns that match them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from schemas.errors import InvalidParams

DOCKER_HUB = "docker.io"
#: The digest of an image's configuration, which names it for good.
IMAGE_ID = re.compile(r"sha256:[0-9a-f]{64}")

_REGISTRY = re.compile(r"([a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(:[0-9]+)?")
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(
    rf"{_COMPONENT}(/{_COMPONENT})*(:\w[\w.-]{{0,127}})?(@{IMAGE_ID.pattern})?", re.ASCII
)


def split_name(name: str) -> tuple[str, str]:
    """The registry of a name or a pattern, and the rest with the tag that it implies."""
    first, slash, rest = name.partition("/")
    if not (slash and (first == "localhost" or set(first) & set(".:"))):
        first, rest = DOCKER_HUB, name
    registry = DOCKER_HUB if first == f"index.{DOCKER_HUB}" else first
    if registry == DOCKER_HUB and rest.count("/") == 1 and not rest.startswith("library/*"):
        rest = rest.removeprefix("library/")
    if "@" in rest:  # a digest overrules a tag
        rest = re.sub(r":[^/@]*@", "@", rest)
    return registry, rest if ":" in rest or rest.endswith("*") else f"{rest}:latest"


def normalize(name: str) -> str:
    """The one spelling of a name: `debian:latest` for `docker.io/library/debian`."""
    registry, rest = split_name(name)
    if len(name) > 512 or not (_REGISTRY.fullmatch(registry) and _REPOSITORY.fullmatch(rest)):
        raise InvalidParams(
            f"{name[:200]!r} is no name for an image. One looks like `python:3.13` or "
            "`ghcr.io/team/task:7`, in lower case up to the tag."
        )
    is_implied = split_name(rest)[0] == registry
    return rest if is_implied else f"{registry}/{rest}"


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name is well formed and fits a pattern. No `*` reaches into another registry."""
    try:
        registry, rest = split_name(normalize(name))
    except InvalidParams:
        return False
    spellings = [rest, f"library/{rest}"] if registry == DOCKER_HUB and "/" not in rest else [rest]
    return any(
        (registry == allowed_registry or fnmatchcase(registry, allowed_registry))
        and any(fnmatchcase(spelling, allowed) for spelling in spellings)
        for allowed_registry, allowed in map(split_name, patterns)
    )
