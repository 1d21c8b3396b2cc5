"""An embedding model behind an OpenAI-compatible API."""

import msgspec
import numpy as np

from sandbox.net.http.fetch import TooLarge, deadline
from sandbox.net.http.service import Rejected, Service, ServiceSettings
from schemas.errors import ToolError

from ...settings import EmbedderSettings
from .onnx import Floats

_TEXTS_PER_REQUEST = 32  # at first; a service that takes fewer is sent fewer


class _Embedding(msgspec.Struct):
    embedding: list[float]
    index: int | None = None  # Gemini leaves out a 0, and some services send none


class _Answer(msgspec.Struct):
    data: list[_Embedding]


class EmbeddingApi:
    """Turns texts into vectors by calling the API."""

    def __init__(self, settings: EmbedderSettings) -> None:
        key = settings.api_key.strip()
        self._model = settings.model
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        if key and "api-version=" in (settings.url or ""):  # a deployment of Azure OpenAI
            self._headers["api-key"] = key
        self._batch_size = _TEXTS_PER_REQUEST
        self._service = Service(
            "The embedding service",
            "resources.rag.config.embedder",
            ServiceSettings(api_key=key, url=settings.url or "", timeout=settings.timeout),
        )

    async def __call__(self, texts: list[str]) -> Floats:
        size, vectors = self._batch_size, list[list[float]]()
        while batch := texts[len(vectors) : len(vectors) + size]:
            try:
                vectors += await self._request(batch)
            except (Rejected, TooLarge):
                if len(batch) == 1:
                    raise
                size //= 2
        # Kept only after success, or one unacceptable text would shrink everybody's batches.
        self._batch_size = min(self._batch_size, size)
        return np.array(vectors, np.float32)

    async def _request(self, texts: list[str]) -> list[list[float]]:
        service, body = self._service, msgspec.json.encode({"model": self._model, "input": texts})
        with deadline(service.settings.timeout, f"{service.section}.timeout"):
            answer = await service.post(service.url("/embeddings"), body, _Answer, self._headers)
        vectors = {
            position if item.index is None else item.index: item.embedding
            for position, item in enumerate(answer.data)
        }
        if sorted(vectors) != list(range(len(texts))):
            raise ToolError("The embedding service did not send one vector for each text.")
        return [vectors[index] for index in range(len(texts))]
