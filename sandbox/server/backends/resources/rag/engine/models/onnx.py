"""Runs a transformer with ONNX Runtime."""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, Truncation

from schemas.errors import Unavailable

from ...settings import ModelSettings

Floats = NDArray[np.float32]
# Reduces a batch's output, given its attention mask, to one row a text.
Pool = Callable[[Floats, NDArray[np.int64]], Floats]

# Larger batches are slower for each text, as they fall out of the processor's cache.
_BATCH_TOKENS = 512
MAX_CONCURRENT_RUNS = 3  # each uses every core, so more would only take memory
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_THREADS = min(_CORES, 8)


class OnnxModel:
    """A tokenizer and a transformer. Calling it gives one row for each text or pair of texts."""

    def __init__(self, settings: ModelSettings, role: str, pool: Pool) -> None:
        """Load the model, downloading it if need be. `role` is its key in the configuration."""
        try:
            import onnxruntime
        except ImportError:
            api = f"set {role}.url to an OpenAI-compatible API, or " if role == "embedder" else ""
            raise Unavailable(
                f"The {role} needs the package onnxruntime, which is missing: it has no build for "
                f"some Pythons and Macs. Install it, or in resources.rag.config {api}set {role} "
                "to null to search without it. Then restart."
            ) from None
        options = onnxruntime.SessionOptions()
        # By default idle threads spin, on cores that searches, boxes and the gateway need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            tokenizer = Tokenizer.from_file(_fetch(settings.model, "tokenizer.json"))
            tokenizer.padding = None
            tokenizer.truncation = Truncation(max_length=settings.max_tokens)
            self._tokenizer = tokenizer.compile()
            path = _fetch(settings.model, settings.onnx_file)
            # Such a model rounds a batch to one scale, so a text's result would depend on the
            # others. Each text runs alone instead, and the cores take a text each.
            self._alone = _quantizes_inputs(path)
            options.intra_op_num_threads = 1 if self._alone else _THREADS
            self._session = onnxruntime.InferenceSession(
                path, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # three libraries, whose errors share no narrower base
            # The Hub's client words every failure as a lost connection, even a refusal.
            cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
            raise Unavailable(
                f"The {role} {settings.model!r} could not be loaded ({cause}). A model is "
                "downloaded from the Hugging Face Hub once, so the first start needs the network. "
                f"Without one, set resources.rag.config.{role}.model to a folder that holds "
                f"tokenizer.json, and {role}.file to the ONNX file in it or in the Hub's cache "
                f"(now {settings.onnx_file}), or set {role} to null to search without it. "
                "Then restart."
            ) from None
        self._inputs = [node.name for node in self._session.get_inputs()]
        self._pool = pool
        self._runs = anyio.CapacityLimiter(MAX_CONCURRENT_RUNS)
        self._threads = ThreadPoolExecutor(MAX_CONCURRENT_RUNS * _THREADS)

    async def __call__(self, inputs: Sequence[str | tuple[str, str]]) -> Floats:
        return await anyio.to_thread.run_sync(self._run, inputs, limiter=self._runs)

    def _run(self, inputs: Sequence[str | tuple[str, str]]) -> Floats:
        encodings = [self._tokenizer.encode(text) for text in inputs]
        if self._alone:
            batches, threads = [[n] for n in range(len(inputs))], min(len(inputs), _THREADS)
        else:
            batches, threads = list(_batches_by_length(encodings)), 1
        rows: list[Any] = [None] * len(inputs)
        left = iter(batches)

        def work() -> None:
            for batch in left:
                pooled = self._run_batch([encodings[index] for index in batch])
                for index, row in zip(batch, pooled, strict=True):
                    rows[index] = row

        others = [self._threads.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()
        return np.array(rows, np.float32)

    def _run_batch(self, encodings: list[Encoding]) -> Floats:
        ids, types, mask = np.zeros((3, len(encodings), len(encodings[-1])), np.int64)
        for row, encoding in enumerate(encodings):
            ids[row, : len(encoding)] = encoding.ids
            types[row, : len(encoding)] = encoding.type_ids
            mask[row, : len(encoding)] = 1
        feed = {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
        output = self._session.run(None, {name: feed[name] for name in self._inputs})[0]
        return self._pool(output, mask)


def _quantizes_inputs(path: str) -> bool:
    """Whether a model has an operator of dynamic quantization."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
        return model.find(b"DynamicQuantize") >= 0


def _batches_by_length(encodings: list[Encoding]) -> Iterator[list[int]]:
    """Batches of positions, longest last, that need little padding."""
    batch: list[int] = []
    for index in sorted(range(len(encodings)), key=lambda index: len(encodings[index])):
        length = len(encodings[index])
        if batch and (
            (len(batch) + 1) * length > _BATCH_TOKENS
            or length > 1.25 * len(encodings[batch[0]]) + 4
        ):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _fetch(model: str, file: str) -> str:
    """The path of one of a model's files, which is downloaded if need be."""
    if (folder := Path(model)).is_absolute():
        return str(folder / file)
    import huggingface_hub as hub

    # The cache first: later starts need no network, and the model can't change under a collection.
    with suppress(FileNotFoundError):
        return hub.hf_hub_download(model, file, local_files_only=True)
    # With no network this fails at once, where a download would retry for half a minute.
    with suppress(hub.errors.HfHubHTTPError):
        url = hub.hf_hub_url(model, file)
        hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    return hub.hf_hub_download(model, file)
