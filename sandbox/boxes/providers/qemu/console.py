"""What a machine prints on its serial port, and QEMU on stderr."""

import re
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from sandbox.net.tail import Tail

_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x09\x0b-\x1f\x7f]")


class Console:
    """The last lines of that output, for progress events and errors."""

    def __init__(self) -> None:
        self.closed = False
        self._tail = Tail(4000)

    async def follow(self, stream: ByteStream) -> None:
        """Read for as long as the machine runs: it would stall on a full pipe."""
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for data in stream:
                self._tail.add(data)
                await anyio.sleep(0.05)  # QEMU writes a byte at a time
        self.closed = True

    def last_lines(self, count: int) -> str:
        whole_lines = self._tail.data.rpartition(b"\n")[0].decode(errors="replace")
        lines = filter(None, map(str.strip, _CONTROLS.sub("", whole_lines).splitlines()))
        return "\n".join(list(lines)[-count:])

    def shows_kvm_failure(self) -> bool:
        """Whether KVM has failed, as it may when nested. QEMU then pauses the machine for ever."""
        return b"KVM internal error" in self._tail.data or b"KVM: entry failed" in self._tail.data
