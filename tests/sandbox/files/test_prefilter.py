"""The one use of `re`'s private parser."""

import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.server.backends.resources.files.in_box import prefilter

PATTERNS = st.recursive(
    st.sampled_from(["a", "B", "ab", ".", "[ab]", "^", r"\b"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{}{}", "({}|{})", "({})?{}", "({})+{}", "(?i:{}){}", "(?!{}){}"]),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(PATTERNS, st.sampled_from([0, re.IGNORECASE]), st.text("abAB ", max_size=6))
def test_it_never_skips_a_match(pattern, flags, text):
    regex = re.compile(pattern, flags)
    assert prefilter.quick_test(regex)(text) or not regex.search(text)


def test_this_pythons_parser_is_understood():
    assert prefilter.required_words(re.compile(r"def \w+(_id|key)")) == [["def "], ["_id", "key"]]


@pytest.mark.parametrize(
    "parser",
    [
        None,
        SimpleNamespace(parse=lambda *_: [object()]),
        SimpleNamespace(parse=lambda *_: [(SimpleNamespace(name="LITERAL"), ord("z"))]),
    ],
    ids=["gone", "another shape", "another meaning"],
)
def test_with_any_other_parser_nothing_is_skipped(monkeypatch, parser):
    regex = re.compile("needle")
    monkeypatch.setattr(prefilter, "re", SimpleNamespace(_parser=parser, IGNORECASE=re.IGNORECASE))
    assert prefilter.quick_test(regex)("hay")
