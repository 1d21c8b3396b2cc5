"""Cuts a text into overlapping chunks, at paragraphs or sentences where it can."""

from collections.abc import Callable, Iterator
from functools import cache

from semantic_text_splitter import TextSplitter


def split(
    text: str, size: int, checkpoint: Callable[[], None] = lambda: None
) -> list[tuple[int, int]]:
    """(start, end) of each chunk: at most `size` bytes of UTF-8, blank margins aside.

    The chunks leave no gap, so that the text can be put together again from them. A blank
    text has none. `checkpoint` is called every few chunks, and may raise to stop the work.
    """
    if len(text) <= size and len(text.encode()) <= size:  # as most records are
        return [(0, len(text))] if text.strip() else []
    spans = list(_spans(text, size, checkpoint))
    if not spans:
        return []
    starts = [0] + [start for start, _ in spans[1:]]
    following = [*starts[1:], len(text)]
    return [
        (start, max(end, next_start))
        for start, (_, end), next_start in zip(starts, spans, following, strict=True)
    ]


def _spans(text: str, size: int, checkpoint: Callable[[], None]) -> Iterator[tuple[int, int]]:
    # The splitter's time grows faster than its input, so it is shown a few chunks at a time.
    window = 4 * size
    at = 0
    while at < len(text):
        checkpoint()
        found = _splitter(size).chunk_indices(text[at : at + window])
        spans = [(at + start, at + start + len(chunk)) for start, chunk in found]
        if not spans or at + window >= len(text):
            at += window
        elif spans[-1][0] > at:
            at, _ = spans.pop()  # the window may have cut the last one short
        else:
            _, at = spans[-1]
        # The splitter's idea of white space is a little narrower than Python's.
        yield from ((start, end) for start, end in spans if not text[start:end].isspace())


@cache
def _splitter(size: int) -> TextSplitter:
    return TextSplitter.from_callback(lambda text: len(text.encode()), size, overlap=size // 10)
