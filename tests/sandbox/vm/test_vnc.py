"""The VNC client against a server that says what it likes, and the parsers on their own."""

import struct
import tracemalloc
import zlib
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sandbox.concurrency.background import open_background
from sandbox.server.backends.resources.vm.errors import DesktopLost
from sandbox.server.backends.resources.vm.input.keys import keysyms_of_chord
from sandbox.server.backends.resources.vm.vnc.connection import open_vnc
from sandbox.server.backends.resources.vm.vnc.frame import Frame, Patch
from schemas.errors import InvalidParams, OverLimit, ToolError, Unavailable

UPDATE_REQUEST = struct.pack(">BB4H", 3, 0, 0, 0, 1, 1)


def greeting(width=4, height=2, name_size=0):
    return b"RFB 003.008\n\x01\x01" + struct.pack(">IHH16xI", 0, width, height, name_size)


def update(*rectangles):
    return struct.pack(">BxH", 0, len(rectangles)) + b"".join(rectangles)


def rectangle(x, y, width, height, encoding=0, fill=None):
    pixels = bytes([fill]) * (4 * width * height) if fill is not None else b""
    return struct.pack(">4Hi", x, y, width, height, encoding) + pixels


WHOLE = update(rectangle(0, 0, 4, 2, fill=1))
HAS_TEXT = struct.pack(">B3xiI", 3, -4, 1 << 27 | 1)


@asynccontextmanager
async def connected(hello, *answers):
    """A client whose server sends one answer for each forced update, and then hangs up."""

    async def serve(stream):
        with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
            async with stream:
                await stream.send(hello)
                heard = b""
                for count, answer in enumerate(answers):
                    while heard.count(UPDATE_REQUEST) <= count:
                        heard += await stream.receive()
                    await stream.send(answer)
                await stream.send_eof()
                async for _ in stream:
                    pass

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    failure = None
    async with listener, open_background() as background:
        background.start(listener.serve, serve)
        stream = await anyio.connect_tcp("127.0.0.1", listener.extra(SocketAttribute.local_port))
        try:
            async with open_vnc(stream, background) as vnc:
                yield vnc
        except ToolError as error:
            failure = error  # raised outside, where no exception group wraps it
    if failure:
        raise failure


@pytest.mark.parametrize(
    ("hello", "words"),
    [
        (b"HTTP/1.1 400 Bad", "not VNC's"),
        (b"RFB 003.003\n", "3.8"),
        (b"RFB 003.008\n\x00\x00\x00\x00\x04busy", "busy"),
        (b"RFB 003.008\n\x00\xff\xff\xff\xff", "4294967295 bytes"),
        (b"RFB 003.008\n\x01\x13", "None or VncAuth"),
        (greeting(name_size=2**32 - 1), "4294967295 bytes"),
        (greeting(65535, 65535), "65535x65535"),
        (greeting(0, 0), "0x0"),
        (greeting()[:20], "hung up"),
    ],
)
async def test_a_bad_greeting_is_refused(hello, words):
    with pytest.raises(Unavailable, match=words):
        async with connected(hello):
            pass


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (update(rectangle(0, 0, 65535, 65535)), "outside the screen"),
        (update(rectangle(3, 0, 2, 1)), "outside the screen"),
        (update(*[rectangle(0, 0, 4, 2, fill=1)] * 3), "twice the screen"),
        (update(rectangle(0, 0, 65535, 65535, -223)), "65535x65535"),
        (update(rectangle(0, 0, 1, 1, 7)), "encoding 7"),
        (b"\x63", "unknown type 99"),
        (HAS_TEXT + struct.pack(">B3xiI", 3, -8, 1 << 28 | 1) + b"junk", "damaged clipboard"),
        (struct.pack(">B3xi", 3, -(2**31)), "has ended"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_nonsense_loses_the_desktop(answer, words):
    with pytest.raises(DesktopLost, match=words):
        async with connected(greeting(), WHOLE, answer) as vnc:
            await vnc.refresh()


async def test_an_update_in_slivers_is_refused():
    with pytest.raises(DesktopLost, match="slivers"):
        async with connected(greeting(1, 60_000), update(*[rectangle(0, 0, 0, 60_000)] * 20)):
            pass


async def test_a_server_cannot_keep_us_busy_with_updates_of_its_own_accord():
    with pytest.raises(DesktopLost, match="not asked for"):
        async with connected(greeting(), HAS_TEXT + WHOLE, WHOLE * 10) as vnc:
            await vnc.read_clipboard()  # which waits, and asks for no pixels


async def test_a_clipboard_bomb_is_not_unpacked():
    packer = zlib.compressobj()
    bomb = packer.compress((64 << 20).to_bytes(4))
    bomb += b"".join(packer.compress(bytes(1 << 20)) for _ in range(64)) + packer.flush()
    message = struct.pack(">B3xiI", 3, -4 - len(bomb), 1 << 28 | 1) + bomb
    async with connected(greeting(), HAS_TEXT + WHOLE, message + WHOLE) as vnc:
        tracemalloc.start()
        try:
            with pytest.raises(OverLimit):
                await vnc.read_clipboard()
            assert tracemalloc.get_traced_memory()[1] < 16 << 20
        finally:
            tracemalloc.stop()


async def test_a_plain_server_may_resize_its_screen_and_has_a_latin_1_clipboard():
    resized = update(rectangle(0, 0, 2, 3, -223))
    repainted = update(rectangle(0, 0, 2, 3, fill=9))
    copied = struct.pack(">B3xi", 3, 4) + b"caf\xe9"
    async with connected(
        greeting(), WHOLE, resized, repainted, repainted, copied + repainted
    ) as vnc:
        frame = await vnc.refresh()
        assert (frame.width, frame.height, frame.pixels) == (2, 3, b"\x09" * 24)
        assert await vnc.read_clipboard() == "café"
        with pytest.raises(Unavailable, match="Latin-1"):
            vnc.clipboard.offer("测")


@given(
    st.lists(st.sampled_from([WHOLE[:9], b"\0", b"\3", b"\xf8", b"\xff"]) | st.binary(max_size=9))
)
async def test_any_bytes_at_all_end_in_a_clear_error(caplog, pieces):
    with pytest.raises(DesktopLost):
        async with connected(greeting(), WHOLE, b"".join(pieces)) as vnc:
            for _ in range(len(pieces) + 1):
                await vnc.refresh()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@st.composite
def patches(draw):
    x, y = draw(st.integers(0, 3)), draw(st.integers(0, 2))
    width, height = draw(st.integers(1, 4 - x)), draw(st.integers(1, 3 - y))
    size = 4 * width * height
    pixels = draw(st.just(bytes(size)) | st.binary(min_size=size, max_size=size))
    return Patch(x, y, width, height, bytearray(pixels))


@given(st.lists(patches(), max_size=4))
def test_patching_agrees_with_pillow_and_leaves_the_old_frame_alone(changes):
    blank, expected = Frame.blank(4, 3), Image.new("RGBA", (4, 3))
    for x, y, width, height, pixels in changes:
        expected.paste(Image.frombytes("RGBA", (width, height), pixels), (x, y))
    patched = blank.patched(changes)
    assert patched.pixels == expected.tobytes()
    assert not any(blank.pixels)
    assert (patched is blank) == (not any(any(change.pixels) for change in changes))


@given(st.lists(st.sampled_from(["ctrl", "+", "a", "ß", "İ", " ", "F5"]), min_size=1))
def test_a_chord_has_one_keysym_for_each_name(names):
    assert len(keysyms_of_chord("+".join(names))) == len(names)


@given(st.text(min_size=1))
def test_any_text_is_a_chord_or_is_refused(text):
    with suppress(InvalidParams):
        assert all(0x20 <= keysym < 2**29 for keysym in keysyms_of_chord(text))
