"""A second look at a hybrid search's best chunks, for what BM25 and vectors both miss.

BM25 lets one repeated word make up for an absent one, and knows nothing of order or of headings.
A vector blurs names and numbers. The weights were fitted to the benchmark's tuning questions.
"""

import re
import string
from itertools import pairwise

from ..storage.layout import Row

RESCORED = 10  # chunks, whatever `top_k` is, so that it doesn't decide which comes first
# What each is worth at most, beside a fused score of 1.
_COVERAGE = 0.9  # the chunk has the query's words, as they were typed
_HEADING = 0.6  # so has its own heading, with any endings
_PHRASES = 0.3  # they follow one another, as in the query
_OPENING = 0.4  # it doesn't merely continue a section, whose heading every chunk is found by
_BEST = 1 + _COVERAGE + _HEADING + _PHRASES + _OPENING

_MAX_WORDS = 32
_MAX_CHARS = 4_000  # of a chunk
_STEM = 4  # the fewest letters that are looked for within longer words
_SEPARATORS = (string.punctuation + string.whitespace).encode()
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
# Not "IT" or "A", which may be names.
_STOP_WORDS = re.compile(
    r"(?<!\S)(?:a|an|and|are|as|at|be|but|by|for|if|in|into|is|it|of|on|or|such|that|[Tt]he|their"
    r"|then|there|these|they|this|to|was|will|with|from|about|my|me|have|has|were"
    # The words that make a question, which would otherwise favour every other question.
    r"|[Hh]ow|[Ww]h(?:at|ich|y|ere|en)|who|[Dd]o|[Dd]oes|[Dd]id|[Cc]an|[Ss]hould|I)(?!\S)"
)


def without_stop_words(query: str) -> str:
    """The query without the commonest English words, unless those are all that it has."""
    return _STOP_WORDS.sub("", query).strip() or query


def rescore(keywords: str, ranked: list[tuple[Row, float]]) -> list[tuple[Row, float]]:
    """The chunks in a better order, with scores that are still from 0 to 1."""
    typed = _plain(keywords).split()[:_MAX_WORDS]
    words = {word if _is_long(word) else f" {word} " for word in typed}
    stems = {word[: max(_STEM, len(word) - 3)] if _is_long(word) else word for word in words}
    phrases = {f"{first} {second}" for first, second in pairwise(typed)}

    def bonus(row: Row) -> float:
        headings = row.read_place().headings
        text = _plain(row.text.lstrip()[:_MAX_CHARS])
        heading = _plain(headings[-1]) if headings else " "
        return (
            _COVERAGE * _share(words, _plain(" ".join([row.id, *headings])) + text)
            + _HEADING * _share(stems, heading)
            + _PHRASES * _share(phrases, text)
            + _OPENING * (heading in text[: len(heading) + 200])
        )

    best = [(row, score + bonus(row)) for row, score in ranked[:RESCORED]]
    best.sort(key=lambda pair: pair[1], reverse=True)
    return [(row, score / _BEST) for row, score in best + ranked[RESCORED:]]


def _plain(text: str) -> str:
    """A text's words in lower case, with one space on either side of each."""
    if not text.isascii():  # only then, as it takes many times longer than what follows
        text = re.sub(r"\W+", " ", text)
    words = text.lower().encode().translate(_TO_SPACES).split()
    return f" {b' '.join(words).decode()} "


def _is_long(word: str) -> bool:
    """Whether it would mean the same within a longer word, as `R` and `2024` would not."""
    return len(word) >= _STEM and word.isalpha()


def _share(parts: set[str], text: str) -> float:
    return sum(part in text for part in parts) / len(parts) if parts else 0
