"""The embedder and the reranker."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import anyio
import numpy as np
from numpy.typing import NDArray

from sandbox.owner import Owner
from schemas.errors import Unavailable

from ...settings import EmbedderSettings, ModelSettings
from ..batcher import Batcher
from .api import EmbeddingApi
from .onnx import MAX_CONCURRENT_RUNS, Floats, OnnxModel

TEXTS_PER_RUN = 32  # between runs, others get their turn and a job can be cancelled
# Part of the stored format: collections record this sentence's vector. Never change it.
_PROBE = "A tug tows the barge upriver, past seven bridges, before the tide turns."


class Embedder:
    """Turns texts into vectors of length one."""

    fingerprint: Floats

    def __init__(
        self, settings: EmbedderSettings, run: Callable[[list[str]], Awaitable[Floats]]
    ) -> None:
        self.name = settings.model
        self._settings = settings
        self._run = run
        self._indexing = anyio.CapacityLimiter(MAX_CONCURRENT_RUNS - 1)  # leaves a run for queries
        self._batchers = WeakValueDictionary[Owner, Batcher[str, Floats]]()

    @classmethod
    async def load(cls, settings: EmbedderSettings) -> "Embedder":
        if settings.url:
            self = cls(settings, EmbeddingApi(settings))
        else:
            pool = partial(_pool, settings.pooling)
            self = cls(
                settings, await anyio.to_thread.run_sync(OnnxModel, settings, "embedder", pool)
            )
        [self.fingerprint] = await self.documents([_PROBE])
        return self

    def matches(self, fingerprint: Sequence[float]) -> bool:
        """Whether vectors of the model with that fingerprint can be compared with this one's.

        Names don't tell: a model may move to a folder, and an API may change what a name means.
        """
        return len(fingerprint) == len(self.fingerprint) and bool(
            self.fingerprint @ np.array(fingerprint) > 0.98
        )

    async def documents(self, texts: list[str]) -> Floats:
        async with self._indexing:
            return await self._embed(self._settings.document_prefix, texts)

    def queries_of(self, owner: Owner) -> Batcher[str, Floats]:
        """What embeds an owner's queries. A batch waits for the last, so owners share none."""
        return self._batchers.setdefault(owner, Batcher(self._queries))

    async def _queries(self, texts: list[str]) -> list[Floats]:
        vectors: list[Floats] = []
        while part := texts[len(vectors) : len(vectors) + TEXTS_PER_RUN]:
            vectors.extend(await self._embed(self._settings.query_prefix, part))
        return vectors

    async def _embed(self, prefix: str, texts: list[str]) -> Floats:
        vectors = await self._run([prefix + text.strip() for text in texts])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors


def _pool(pooling: str, output: Floats, mask: NDArray[np.int64]) -> Floats:
    if output.ndim == 2:  # the model pools for itself
        return output
    if pooling == "cls":
        return output[:, 0]
    total: Floats = np.einsum("bt,btd->bd", mask.astype(np.float32), output)
    return total  # the sum has the mean's direction, and is normalized later


async def load_reranker(settings: ModelSettings) -> OnnxModel:
    """A cross-encoder: it scores (query, passage) pairs."""
    model = await anyio.to_thread.run_sync(
        OnnxModel, settings, "reranker", lambda logits, _mask: logits[:, -1]
    )
    if (await model([(_PROBE, _PROBE)])).ndim != 1:
        raise Unavailable(
            f"The reranker {settings.model!r} gives vectors, not scores. Set "
            "resources.rag.config.reranker.model to a cross-encoder, then restart."
        )
    return model
