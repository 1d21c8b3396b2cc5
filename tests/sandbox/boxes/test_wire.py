"""The supervisor's stream, and the gateway's distrust of it."""

import anyio
import msgspec
import pytest
from anyio.streams.stapled import StapledByteStream
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.boxes.link import Link, decode
from sandbox.boxes.supervisor.process import spawn
from sandbox.content.text import Excerpt
from sandbox.in_box import wire
from schemas.errors import ToolError

FRAMES = st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 255), st.binary(max_size=40))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


def encode(frames):
    return b"".join(wire.header(number, kind, len(data)) + data for number, kind, data in frames)


@given(st.lists(FRAMES), st.integers(1, 60))
def test_frames_are_found_however_the_stream_is_cut(frames, size):
    stream, parser = encode(frames), wire.Parser(40)
    pieces = (stream[start : start + size] for start in range(0, len(stream), size))
    assert [frame for piece in pieces for frame in parser.feed(piece)] == frames


@given(VALUES)
def test_values_are_packed_as_messagepack(value):
    assert msgspec.msgpack.decode(wire.pack(value)) == value


@given(st.lists(st.text()), st.integers(2, 30))
def test_an_excerpt_is_the_head_and_tail(pieces, limit):
    excerpt, text = Excerpt(limit), "".join(pieces)
    for piece in pieces:
        excerpt.add(piece)
    if len(text) <= limit:
        assert str(excerpt) == text and not excerpt.truncated
    else:
        head, tail = text[: limit - limit // 2], text[-(limit // 2) :]
        assert str(excerpt) == f"{head}\n[… {len(text) - limit} characters omitted …]\n{tail}"


async def outcome_of(stream):
    """What a call comes to when a box sends these bytes and hangs up."""
    to_gateway, from_box = anyio.create_memory_object_stream(1)
    to_box, unread = anyio.create_memory_object_stream(1000)
    with to_gateway:
        to_gateway.send_nowait(stream)
    with from_box, to_box, unread:
        link = Link(_Pipe(to_box, from_box))
        channel = link.open(spawn, ["true"], {}, None)
        await link.run()
        try:
            return await channel.result()
        except ToolError as error:
            return error


class _Pipe(StapledByteStream):
    async def receive(self, max_bytes=None):
        return await self.receive_stream.receive()


PLAUSIBLE = st.tuples(
    st.integers(0, 1), st.integers(0, 10), st.binary(max_size=8) | VALUES.map(wire.pack)
)


@settings(max_examples=300)
@given(st.lists(PLAUSIBLE).map(encode), st.binary(max_size=12))
def test_whatever_a_box_sends_is_a_result_or_a_clear_error(frames, noise):
    assert isinstance(anyio.run(outcome_of, frames + noise), int | ToolError)


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (wire.header(0, wire.DATA, 2**31), "2147483648 bytes"),
        (encode([(0, wire.DATA, b"")] * 10_000), "more than it had room for"),
        (encode([(0, wire.CREDIT, b"\xff" * 4)]), "acknowledged more"),
        (encode([(0, wire.FAILURE, b"\x91" * 100_000)]), "nonsense"),
    ],
    ids=["huge frame", "flood", "false credit", "deep nesting"],
)
def test_a_box_that_breaks_the_rules_is_lost(stream, cause):
    assert cause in str(anyio.run(outcome_of, stream))


def test_a_result_nested_too_deeply_is_an_error():
    with pytest.raises(ToolError, match="recursion"):
        decode(b"\x91" * 100_000, list)


def test_the_gateway_cuts_a_long_error_itself():
    failure = encode([(0, wire.FAILURE, wire.pack(("", None, "x" * 500_000)))])
    assert len(str(anyio.run(outcome_of, failure))) == 4000
