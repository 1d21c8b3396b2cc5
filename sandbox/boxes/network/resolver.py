"""A box's name server. It asks nobody: each name gets an address that only stands for it."""

import re
import struct
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Network

#: Set aside for benchmarks (RFC 2544), so no real host has one of these.
_ADDRESSES = IPv4Network("198.18.0.0/15")
#: Queries to any address outside loopback are captured, so an image's own file would do as well.
RESOLV_CONF = f"nameserver {_ADDRESSES[1]}\n"
_FIRST_FOR_NAMES = 2
#: Beyond this, the name that has been unused for longest is forgotten.
MAX_NAMES = 4096

_HEADER = struct.Struct("!2sHHHHH")
_LABEL = re.compile(rb"[a-z0-9_-]{1,63}")
_A, _AAAA = b"\0\1\0\1", b"\0\x1c\0\1"  # each with its class
_RESPONSE, _OPCODE, _RECURSION, _NO_SUCH_NAME = 0x8000, 0x7800, 0x0180, 3
_SECONDS_TO_CACHE = 60


class Resolver:
    """Answers DNS queries. `is_allowed` says whether a name can be reached on any port."""

    def __init__(self, is_allowed: Callable[[str], bool]) -> None:
        self._is_allowed = is_allowed
        self._addresses: dict[str, IPv4Address] = {}
        self._names: dict[str, str] = {}
        self._handed_out = 0

    def host_at(self, address: str) -> str:
        """The name that an address stands for, or else that address."""
        return self._names.get(address, address)

    def answer(self, query: bytes) -> bytes | None:
        """Return the response, or None to what is no query for one host name."""
        if len(query) < _HEADER.size:
            return None
        query_id, flags, questions, *_ = _HEADER.unpack_from(query)
        labels, end = [], _HEADER.size
        while end < len(query) and (length := query[end]):
            labels.append(query[end + 1 : end + 1 + length].lower())
            end += 1 + length
        kind, question = query[end + 1 : end + 5], query[_HEADER.size : end + 5]
        if flags & (_RESPONSE | _OPCODE) or questions != 1 or len(kind) < 4:
            return None

        status, records = 0, []
        if not labels or not all(map(_LABEL.fullmatch, labels)) or labels[-1] == b"invalid":
            status = _NO_SUCH_NAME
        elif kind in (_A, _AAAA):
            address = self._address_of(b".".join(labels).decode())
            if not address:
                status = _NO_SUCH_NAME
            elif kind == _A:  # "\xc0\x0c" points at the name in the question
                records = [
                    b"\xc0\x0c" + _A + struct.pack("!IHI", _SECONDS_TO_CACHE, 4, int(address))
                ]
        header = _HEADER.pack(query_id, _RESPONSE | _RECURSION | status, 1, len(records), 0, 0)
        return b"".join([header, question, *records])

    def _address_of(self, name: str) -> IPv4Address | None:
        if name.rpartition(".")[2] == "localhost":
            return IPv4Address("127.0.0.1")
        if not self._is_allowed(name):
            return None
        address = self._addresses.pop(name, None) or self._unused_address()
        self._addresses[name], self._names[str(address)] = address, name
        if len(self._addresses) > MAX_NAMES:
            del self._names[str(self._addresses.pop(next(iter(self._addresses))))]
        return address

    def _unused_address(self) -> IPv4Address:
        while True:
            index = self._handed_out % (_ADDRESSES.num_addresses - _FIRST_FOR_NAMES)
            self._handed_out += 1
            if str(address := _ADDRESSES[_FIRST_FOR_NAMES + index]) not in self._names:
                return address
