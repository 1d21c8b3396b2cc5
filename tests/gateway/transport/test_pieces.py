"""Requests and frames mean the same however their bytes are cut up."""

import asyncio
import http.client
import io
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets import Close, Opcode

from gateway.transport.http import MAX_HEAD_BYTES, MAX_HEADERS
from gateway.transport.websocket import MAX_FRAGMENTS, MAX_PINGS, WebSocket
from tests.gateway.transport.in_memory import (
    MAX_BODY,
    UPGRADE,
    answer_to,
    frames_in,
    masked,
    open_connection,
)

SIZES = st.lists(st.integers(1, 300), min_size=1, max_size=8)
REQUESTS = st.tuples(
    st.sampled_from(["GET", "HEAD", "POST"]),
    st.sampled_from(["/", "/stream"]),
    st.lists(st.binary(min_size=1, max_size=10), max_size=3),
    st.booleans(),
)
GET = b"GET / HTTP/1.1\r\nHost: h\r\n"


def encode(method, path, parts, chunked):
    head = f"{method} {path} HTTP/1.1\r\nHost: h\r\n".encode()
    if chunked:
        chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])
        return head + b"Transfer-Encoding: chunked\r\n\r\n" + chunks
    return head + b"Content-Length: %d\r\n\r\n" % sum(map(len, parts)) + b"".join(parts)


class KeptOpen(io.BytesIO):
    def close(self):
        pass


def responses(answer, methods):
    """Parse with the standard library, and check that nothing is left over."""
    stream, parsed = KeptOpen(answer), []
    for method in methods:
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: stream), 0, method)
        response.begin()
        parsed.append((response.status, response.read()))
    assert stream.read() == b""
    return parsed


@given(st.lists(REQUESTS, max_size=4), SIZES)
def test_pipelined_requests_are_answered_in_order(requests, sizes):
    answer = answer_to(b"".join(encode(*request) for request in requests), sizes)
    assert responses(answer, [request[0] for request in requests]) == [
        (200, b"" if method == "HEAD" else b"".join(parts)) for method, _, parts, _ in requests
    ]


@given(st.integers(0, len(UPGRADE)), st.integers(0, 9), st.binary(max_size=9), SIZES)
def test_a_damaged_request_is_never_our_failure(caplog, at, removed, inserted, sizes):
    answer = answer_to(UPGRADE[:at] + inserted + UPGRADE[at + removed :], sizes)
    assert answer.startswith(b"HTTP/1.1 ") and not caplog.records


@pytest.mark.parametrize("size", [1000, 2**30])
@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        (GET + b"Cookie: " + b"c" * (MAX_HEAD_BYTES + 2000) + b"\r\n\r\n", 431, b"131072 bytes"),
        (GET + b"A: b\r\n" * MAX_HEADERS + b"\r\n", 431, b"256 headers"),
        (GET + b"Authorization : secret\r\n\r\n", 400, b"illegal header line"),
        (GET + b"Cookie: secret\x01\r\n\r\n", 400, b"Cookie has a control character"),
        (GET + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400, b"Content-Length"),
        (GET + b"Cookie: secret", 400, b"unexpectedly closed"),
        (GET + b"Content-Length: 5\r\n\r\nab", 400, b"complete message body"),
        (GET + b"Transfer-Encoding: chunked\r\n\r\nsecret\r\n", 400, b"illegal chunk header"),
        (encode("POST", "/", [b"x" * MAX_BODY, b"x"], True), 413, b"1000 bytes"),
        (GET + b"Expect: 100-continue\r\nContent-Length: 1001\r\n\r\n", 413, b"1000 bytes"),
        (UPGRADE[:-2] + b"Content-Length: 1\r\n\r\nx", 413, b"no body"),
        (UPGRADE[:-2] + b"Transfer-Encoding: chunked\r\n\r\n", 413, b"no body"),
        (UPGRADE.replace(b"13", b"8"), 400, b"version 13"),
        (UPGRADE[:-2] + b"Sec-WebSocket-Protocol: bearer.secret/=\r\n\r\n", 400, b"escaped"),
        (b"\x16\x03\x01\x02\x00", 400, b"not valid HTTP"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_refusal_names_its_cause_and_quotes_no_secret(data, status, cause, size):
    [(answered, body)] = responses(answer_to(data, [size]), ["GET"])
    assert answered == status and cause in body and b"secret" not in body


@pytest.mark.parametrize(
    "header",
    [
        b"Content-Length: 27",
        b"Transfer-Encoding: chunked",
        b"Expect: 100-continue\r\nContent-Length: 27",
    ],
)
def test_an_unread_body_is_not_taken_for_a_request(header):
    answer = answer_to(GET.replace(b"/", b"/unread", 1) + header + b"\r\n\r\n" + GET + b"\r\n")
    assert responses(answer, ["GET"]) == [(200, b"")] and b"Connection: close" in answer


def test_a_request_with_two_lengths_is_the_last():
    both = GET + b"Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
    assert responses(answer_to(both + GET + b"\r\n"), ["GET"])[0][0] == 400


def test_a_client_that_waits_is_told_to_continue():
    head = GET + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    answer = answer_to(head + b"hi", [len(head)])
    assert answer.startswith(b"HTTP/1.1 100 ") and responses(answer, ["GET"]) == [(200, b"hi")]


MESSAGES = st.tuples(st.just(Opcode.TEXT), st.text().map(str.encode)) | st.tuples(
    st.just(Opcode.BINARY), st.binary(max_size=200)
)


@given(st.lists(st.tuples(MESSAGES, st.lists(st.integers(0, 20), max_size=3))), SIZES)
def test_messages_arrive_whole_between_pings(messages, sizes):
    data, pings = GET + b"\r\n" + UPGRADE, []
    for (opcode, payload), cuts in messages:
        for cut in cuts:  # which may fall inside a character
            pings.append(b"%d" % len(pings))
            data += masked(opcode, payload[:cut], fin=False) + masked(Opcode.PING, pings[-1])
            opcode, payload = Opcode.CONT, payload[cut:]
        data += masked(opcode, payload)
    frames = frames_in(answer_to(data, sizes).partition(b"\r\n\r\n")[2])
    echoes = [bytes.fromhex(f.data.decode()) for f in frames if f.opcode is Opcode.TEXT]
    assert echoes == [payload for (_, payload), _ in messages]
    assert [f.data for f in frames if f.opcode is Opcode.PONG] == pings


def fragmented(count):
    middle = masked(Opcode.CONT, fin=False) * (count - 2)
    return masked(Opcode.TEXT, fin=False) + middle + masked(Opcode.CONT)


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (masked(Opcode.TEXT, b"\xff"), 1007),
        (masked(Opcode.TEXT, b"a", fin=False) + masked(Opcode.CONT, b"\xc3"), 1007),
        (masked(Opcode.CONT), 1002),
        (b"\x81\x01a", 1002),
        (b"\x81\xff" + (2**40).to_bytes(8), 1009),
        (fragmented(MAX_FRAGMENTS + 1), 1009),
        (masked(Opcode.PING) * (MAX_PINGS + 1), 1008),
        (masked(Opcode.PONG) * (MAX_PINGS + 1), 1008),
        (masked(Opcode.CLOSE, Close(4321, "").serialize()), 4321),
    ],
    ids=lambda value: value if isinstance(value, int) else len(value),
)
def test_what_closes_a_socket(data, code):
    *others, last = frames_in(answer_to(UPGRADE + data + masked(Opcode.TEXT, b"late")))
    assert Close.parse(last.data).code == code
    assert all(frame.opcode is Opcode.PONG for frame in others)


def written_frames(connection):
    return frames_in(b"HTTP/1.1 101 \r\n\r\n" + connection.transport.written)


@pytest.mark.anyio
async def test_a_pong_answers_its_own_ping_and_settles_earlier_ones():
    connection, answered = open_connection(), []
    socket = WebSocket(connection, max_size=100, ping_interval=60)
    for number in range(3):
        socket.ping(lambda number=number: answered.append(number))
    first, second, third = (frame.data for frame in written_frames(connection))
    for payload in b"unasked", second, first, second, third:
        connection.data_received(masked(Opcode.PONG, payload))
    assert answered == [1, 2]


@pytest.mark.anyio
@pytest.mark.parametrize(("size", "count"), [(0, 20_000), (100_000, 11)])
async def test_reading_pauses_until_the_messages_have_been_taken(size, count):
    connection = open_connection()
    socket = WebSocket(connection, max_size=size + 1, ping_interval=60)
    connection.data_received(masked(Opcode.BINARY, bytes(size)) * count)
    assert not connection.transport.reading
    for _ in range(count):
        assert await socket.receive_frame() == bytes(size)
    asyncio.get_running_loop().call_soon(connection.abort)
    assert await socket.receive_frame() is None and connection.transport.reading
