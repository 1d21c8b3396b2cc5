"""Addresses and snapshots as text."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.server.backends.resources.browser.network.urls import complete
from sandbox.server.backends.resources.browser.page.actions import part_of
from schemas.errors import InvalidParams, NotPermitted


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("example.com/a.html", "https://example.com/a.html"),
        ("example.com:8443", "https://example.com:8443"),
        (" localhost:3000/a ", "http://localhost:3000/a"),
        ("localhost/a", "http://localhost/a"),
        ("index.html#top", "file:index.html#top"),
        ("dist/index.html", "file:dist/index.html"),
        ("/workspace/a", "file:///workspace/a"),
    ],
)
def test_an_address_gets_its_scheme(address, url):
    assert complete(address) == url


@given(st.lists(st.sampled_from([*"/:.[]#@1a \t\0", "view-source", "chrome", "http", "about"])))
def test_no_address_gets_another_scheme(pieces):
    with suppress(InvalidParams, NotPermitted):
        assert complete("".join(pieces)).partition(":")[0] in ("http", "https", "file")


@given(st.text("ab\n"), st.integers(1, 20))
def test_parts_are_bounded_and_add_up(text, limit):
    parts, offset = [], 0
    while offset is not None:
        part = part_of(text, offset, limit)
        parts.append(part.text)
        offset = part.next_offset
    assert "".join(parts) == text and max(map(len, parts)) <= limit
