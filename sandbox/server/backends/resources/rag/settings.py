"""The `config` section of the rag resource, and the limits that are not settings."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from schemas.config import Count, Seconds, Section

SESSION = "session"  # the collection that is private to a socket
_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

MAX_FILE_BYTES = 64 * 2**20
MAX_FILES = 100_000  # in one call of rag:index
MAX_RECORDS = 1_000_000  # in one CSV or JSON Lines file
MAX_RECORD_VALUES = 1_000_000  # counted by their separators
QUERY_CHARS = 4_096  # a query may be longer, but only this much of it counts
MAX_METADATA_BYTES = 8 * 2**10
MAX_REPEATED_METADATA_BYTES = 256 * 2**20  # in all the chunks of one document
MAX_METADATA_DEPTH = 8
MAX_FILTER_VALUES = 1_000
MAX_FILTER_CONDITIONS = 64


class ModelSettings(Section, frozen=True):
    """An ONNX model: a repository on the Hugging Face Hub, or a folder laid out like one."""

    model: str
    file: str | None = None
    max_tokens: Count = 512

    @property
    def onnx_file(self) -> str:
        # The default model's weights have 7 bits there, so they can't saturate the 16-bit sums of
        # an x86 processor without VNNI. Another model's quantized file may be less careful.
        usual = "onnx/model_quantized.onnx" if self.model == _DEFAULT_MODEL else "onnx/model.onnx"
        return self.file or usual


class EmbedderSettings(ModelSettings, frozen=True):
    """What turns text into vectors: a model run here, or with `url` one behind an API."""

    model: str = _DEFAULT_MODEL
    pooling: Literal["mean", "cls"] = "mean"
    query_prefix: str = ""
    document_prefix: str = ""
    url: Annotated[str, Meta(pattern="^https?://")] | None = None
    api_key: str = ""
    timeout: Seconds = 60


class RagSettings(Section, frozen=True):
    path: str | None = None
    storage_options: dict[str, str] = {}  # noqa: RUF012 - msgspec copies it
    read_only: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    embedder: EmbedderSettings | None = EmbedderSettings()
    reranker: ModelSettings | None = None
    # In bytes, which follow a model's tokens across scripts far better than characters do.
    chunk_bytes: Annotated[int, Meta(ge=100, le=16_000)] = 1200
    cache_mib: Count = 1_024
    max_session_chunks: Count = 20_000
    max_collections: Count = 1_000
    max_owner_mib: Count = 10_240
    max_token_mib: Count | None = None

    def is_read_only(self, name: str) -> bool:
        return _matches(name, self.read_only)

    def is_shared(self, name: str) -> bool:
        return _matches(name, self.shared) and not self.is_read_only(name)

    def with_absolute_paths(self, directory: Path, storage: Path) -> "RagSettings":
        """A copy in which relative folders start at `directory`, which holds the config file.

        Without a `path`, the collections are in the gateway's `storage` directory.
        """
        path = self.path or str(storage / "rag")
        if "://" not in path:
            path = str(directory / Path(path).expanduser())
        embedder = _with_absolute_path(self.embedder, directory)
        reranker = _with_absolute_path(self.reranker, directory)
        return replace(self, path=path, embedder=embedder, reranker=reranker)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a stored collection's name fits a pattern. Case is ignored, as on some disks."""
    return name != SESSION and any(fnmatchcase(name.lower(), each.lower()) for each in patterns)


_Model = TypeVar("_Model", bound=ModelSettings)


def _with_absolute_path(settings: _Model | None, directory: Path) -> _Model | None:
    if settings and settings.model.startswith((".", "~")):
        return replace(settings, model=str(directory / Path(settings.model).expanduser()))
    return settings
