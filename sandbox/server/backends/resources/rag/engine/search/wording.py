"""A second look at a hybrid search's best chunks, for what BM25 and vectors both miss.

BM25 lets one repeated word make up for an absent one, and knows nothing of order or of headings.
A vector blurs names and numbers. The weights were chosen on the benchmarks' corpora.
"""

import re
import string
import unicodedata
from itertools import pairwise

from ..storage.layout import Row

RESCORED = 10  # chunks, whatever `top_k` is
# What each is worth at most, beside a fused score of 1.
_COVERAGE = 0.6  # the chunk has the query's words, with any endings
_HEADING = 0.6  # so has its own heading
_PHRASES = 0.3  # they follow one another, as in the query

_MAX_WORDS = 64  # a longer query is a pasted text, which its meaning matches better
_MAX_CHARS = 4_000  # of a chunk
_STEM = 4  # the fewest letters that are looked for within longer words
_SEPARATORS = (string.punctuation + string.whitespace).encode()
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
# Not \W, which would also cut Hindi and Thai words at their vowels.
_OTHER_SEPARATORS = re.compile(
    r"[\xa1-\xbf\u060c\u061f\u0964\u2000-\u2bff\u3000-\u3003\u3008-\u301f]"
)
_ACCENTS = re.compile(r"[\u0300-\u036f]")
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]+")  # Chinese and Japanese
_NUMBERING = re.compile(r"#.*|^\d+$")  # in an id: "order 17" doesn't ask for a file's 17th row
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
    """The chunks in a better order. Each takes the score of its new place, to keep their scale."""
    words = _plain(keywords).split()
    if len(words) > _MAX_WORDS:
        return ranked
    stems = {_stem(word) for word in words}
    phrases = {f" {first} {_stem(second).lstrip()}" for first, second in pairwise(words)}

    def merit(pair: tuple[Row, float]) -> float:
        row, score = pair
        headings = row.read_place().headings
        names = _plain(" ".join([_NUMBERING.sub("", row.id), *headings]))
        text = _plain(row.text.lstrip()[:_MAX_CHARS])
        return (
            score
            + _COVERAGE * _share(stems, names + text)
            + _HEADING * _share(stems, _plain(headings[-1]) if headings else "")
            + _PHRASES * _share(phrases, text)
        )

    reordered = sorted(ranked[:RESCORED], key=merit, reverse=True) + ranked[RESCORED:]
    return [(row, score) for (row, _), (_, score) in zip(reordered, ranked, strict=True)]


def _plain(text: str) -> str:
    """A text's words in lower case and without accents, with one space on either side of each.

    Each Chinese or Japanese character counts as a word.
    """
    if not text.isascii():  # only then, as it takes many times longer than what follows
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
        text = _OTHER_SEPARATORS.sub(" ", text)
        text = _UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", text)
    words = text.casefold().encode().translate(_TO_SPACES).split()
    return f" {b' '.join(words).decode()} "


def _stem(word: str) -> str:
    """What to look for. A word such as `R` or `2024` means something else within a longer one."""
    if len(word) >= _STEM and word.isalpha():
        return word[: max(_STEM, len(word) - 3)]
    return f" {word} "


def _share(parts: set[str], text: str) -> float:
    return sum(part in text for part in parts) / len(parts) if parts else 0
