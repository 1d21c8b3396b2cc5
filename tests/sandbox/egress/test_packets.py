"""What the gateway reads of a box's packets and DNS queries, whatever they hold."""

import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.boxes.network.packets import Packet
from sandbox.boxes.network.resolver import MAX_NAMES, Resolver

A, AAAA, MX = 1, 28, 15
HEADER = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0)
ENDPOINTS = st.tuples(st.ip_addresses(v=4).map(str), st.integers(0, 65535))


def look_up(resolver, name, kind=A):
    """Return the status of the answer, and its address if it has one."""
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    answer = resolver.answer(HEADER + labels + struct.pack("!xHH", kind, 1))
    query_id, flags, _, records = struct.unpack_from("!4H", answer)
    assert query_id == 7
    return flags & 0xF, socket.inet_ntoa(answer[-4:]) if records else None


@given(st.from_regex(r"([a-zA-Z0-9_-]{1,63}\.){0,2}test", fullmatch=True))
def test_a_name_keeps_its_address_which_leads_back_to_it(name):
    resolver = Resolver(lambda _: True)
    _, address = look_up(resolver, name)
    assert look_up(resolver, "another.example")[1] != address
    assert look_up(resolver, name.upper()) == (0, address)
    assert resolver.host_at(address) == name.lower()


@pytest.mark.parametrize(
    ("name", "kind", "answer"),
    [
        ("a.test", AAAA, (0, None)),
        ("a.test", MX, (0, None)),
        ("blocked.test", A, (3, None)),
        ("blocked.test", AAAA, (3, None)),
        ("a.invalid", A, (3, None)),
        ("a b.test", A, (3, None)),
        ("app.localhost", A, (0, "127.0.0.1")),
    ],
)
def test_answers(name, kind, answer):
    assert look_up(Resolver(lambda name: name != "blocked.test"), name, kind) == answer


def test_past_the_limit_the_name_unused_for_longest_is_forgotten():
    resolver = Resolver(lambda _: True)
    addresses = [look_up(resolver, f"n{number}.test")[1] for number in range(MAX_NAMES)]
    look_up(resolver, "n0.test")
    assert look_up(resolver, "one-more.test")[1] not in addresses
    assert [resolver.host_at(a) for a in addresses[:3]] == ["n0.test", addresses[1], "n2.test"]


@given(st.binary(max_size=80), st.sampled_from([b"", HEADER, HEADER + b"\1a\0"]))
def test_any_query_gets_its_own_id_back_or_no_answer(rest, start):
    answer = Resolver(lambda _: True).answer(start + rest)
    assert answer is None or answer[:2] == (start + rest)[:2]


@given(st.binary(max_size=80), st.sampled_from([b"", bytes(20) + struct.pack("HH", 84, 9)]))
def test_any_message_is_a_packet_with_a_whole_header_or_none(rest, start):
    packet = Packet.from_log(start + rest)
    assert packet is None or len(packet.segment) >= 8


@given(ENDPOINTS, ENDPOINTS, st.binary(min_size=16, max_size=60))
def test_a_replay_and_a_reset_have_the_right_ends_and_checksum(source, destination, rest):
    syn = Packet(6, source, destination, struct.pack("!HH", source[1], destination[1]) + rest)
    for data, ends in (syn.replay(), (source, destination)), (syn.reset(), (destination, source)):
        packet = Packet.parse(data)
        assert (packet.source, packet.destination) == ends
        summed = data[12:20] + struct.pack("!HH", 6, len(packet.segment)) + packet.segment + b"\0"
        total = sum(struct.unpack_from(f"!{len(summed) // 2}H", summed))
        while total > 0xFFFF:
            total = (total >> 16) + (total & 0xFFFF)
        assert total == 0xFFFF
