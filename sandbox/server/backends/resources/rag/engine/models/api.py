"""An embedding model behind an OpenAI-compatible API."""

import msgspec
import numpy as np

from sandbox.net.http.fetch import deadline
from sandbox.net.http.service import Service, ServiceSettings
from sandbox.server.backends.resources.rag.engine.models.onnx import Floats
from sandbox.server.backends.resources.rag.settings import EmbedderSettings
from schemas.errors import ToolError

_TEXTS_PER_REQUEST = 32  # the most that some servers take by default


class _Embedding(msgspec.Struct):
    index: int
    embedding: list[float]


class _Answer(msgspec.Struct):
    data: list[_Embedding]


class EmbeddingApi:
    def __init__(self, settings: EmbedderSettings) -> None:
        key = settings.api_key.strip()
        self._model = settings.model
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._service = Service(
            "The embedding service",
            "resources.rag.config.embedder",
            ServiceSettings(api_key=key, url=settings.url or "", timeout=settings.timeout),
        )

    async def __call__(self, texts: list[str]) -> Floats:
        vectors = []
        for at in range(0, len(texts), _TEXTS_PER_REQUEST):
            batch = texts[at : at + _TEXTS_PER_REQUEST]
            body = msgspec.json.encode({"model": self._model, "input": batch})
            url = self._service.url("/embeddings")
            with deadline(self._service.settings.timeout, f"{self._service.section}.timeout"):
                answer = await self._service.post(url, body, _Answer, self._headers)
            items = sorted(answer.data, key=lambda item: item.index)
            if [item.index for item in items] != list(range(len(batch))):
                raise ToolError("The embedding service did not send one vector for each text.")
            vectors += [item.embedding for item in items]
        return np.array(vectors, np.float32)
