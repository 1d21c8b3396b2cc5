"""Building a Dockerfile from a client: its steps run in a box, and the result is a checkpoint."""

from .builder import build
from .syntax import BuildFailed

__all__ = ["BuildFailed", "build"]
