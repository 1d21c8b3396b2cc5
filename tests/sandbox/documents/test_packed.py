import gzip

import pytest

from sandbox.content.documents.packed import gunzip

TIDE = gzip.compress(b"tide")


@pytest.mark.parametrize(
    ("data", "content"),
    [
        (b"", b""),
        (TIDE, b"tide"),
        (TIDE + bytes(9), b"tide"),
        (TIDE * 2, b"tidetide"),
        (TIDE * 9, b"tidetidetid"),
        (gzip.compress(bytes(10**6)), bytes(11)),
    ],
    ids=["empty", "plain", "padded", "two members", "many members", "too long"],
)
async def test_all_members_are_read_to_just_past_the_limit(data, content):
    assert await gunzip(data, 10) == content


@pytest.mark.parametrize("data", [b"text", TIDE[:-1], TIDE + TIDE[:-1], TIDE + b"text"], ids=len)
async def test_damage_is_noticed(data):
    with pytest.raises(gzip.BadGzipFile):
        await gunzip(data, 100)
