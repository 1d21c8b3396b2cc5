"""How what a caller types as an address becomes a URL."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.server.backends.resources.browser.network.urls import complete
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
