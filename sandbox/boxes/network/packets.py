"""The few IPv4 packets that the gateway reads from a box and writes to it. No I/O."""

import socket
import struct
from typing import NamedTuple, Self

_IP_HEADER = struct.Struct("!B7xBB2x4s4s")
_NETLINK_HEADERS_BYTES, _NFULA_PAYLOAD = 20, 9
_SHORTEST = {socket.IPPROTO_TCP: 20, socket.IPPROTO_UDP: 8}
_RST_ACK = 0x14

Endpoint = tuple[str, int]


class Packet(NamedTuple):
    """A TCP or UDP packet from a box. `segment` is all that follows the IP header."""

    protocol: int
    source: Endpoint
    destination: Endpoint
    segment: bytes

    @classmethod
    def from_log(cls, message: bytes) -> Self | None:
        """Read a message of netfilter's log. None if it has no whole TCP or UDP header."""
        offset = _NETLINK_HEADERS_BYTES
        while offset + 4 <= len(message):
            length, kind = struct.unpack_from("HH", message, offset)
            if kind == _NFULA_PAYLOAD:
                return cls.parse(message[offset + 4 : offset + length])
            offset += max(length + -length % 4, 4)
        return None

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        if len(data) < _IP_HEADER.size:
            return None
        first, _, protocol, source, destination = _IP_HEADER.unpack_from(data)
        segment = data[(first & 0xF) * 4 :]
        if protocol not in _SHORTEST or len(segment) < _SHORTEST[protocol]:
            return None
        ports = struct.unpack_from("!HH", segment)
        ends = zip(map(socket.inet_ntoa, (source, destination)), ports, strict=True)
        return cls(protocol, next(ends), next(ends), segment)

    @property
    def datagram(self) -> bytes:
        """The content of a UDP packet."""
        return self.segment[8:]

    def udp_reply(self, content: bytes) -> bytes:
        header = struct.pack("!HHH2x", self.destination[1], self.source[1], 8 + len(content))
        return _ip_packet(self.protocol, self.destination, self.source, header + content)

    def replay(self) -> bytes:
        """This TCP packet again, with the checksum that loopback never filled in."""
        return _tcp_packet(self.source, self.destination, self.segment)

    def reset(self) -> bytes:
        """The answer to a SYN that means "connection refused"."""
        acknowledged = (int.from_bytes(self.segment[4:8]) + 1) & 0xFFFF_FFFF
        ports = self.destination[1], self.source[1]
        segment = struct.pack("!HH4xIBB6x", *ports, acknowledged, 5 << 4, _RST_ACK)
        return _tcp_packet(self.destination, self.source, segment)


def _tcp_packet(source: Endpoint, destination: Endpoint, segment: bytes) -> bytes:
    before, after = segment[:16], segment[18:]
    pseudo_header = socket.inet_aton(source[0]) + socket.inet_aton(destination[0])
    pseudo_header += struct.pack("!HH", socket.IPPROTO_TCP, len(segment))
    # A ones' complement sum of 16-bit words is the remainder of a division by 0xFFFF.
    checksum = -int.from_bytes(pseudo_header + before + after + bytes(len(after) % 2)) % 0xFFFF
    return _ip_packet(
        socket.IPPROTO_TCP, source, destination, before + checksum.to_bytes(2) + after
    )


def _ip_packet(protocol: int, source: Endpoint, destination: Endpoint, segment: bytes) -> bytes:
    """The kernel fills in the length, the id and the header's checksum."""
    addresses = socket.inet_aton(source[0]), socket.inet_aton(destination[0])
    return _IP_HEADER.pack(0x45, 64, protocol, *addresses) + segment
