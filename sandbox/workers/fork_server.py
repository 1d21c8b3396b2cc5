"""The process that workers are forked from, and a worker's main loop.

It starts with none of the gateway's environment and never sees a job's data, so a new worker
holds no secret. Each request for a worker brings two descriptors: the worker's socket, and a
lease. When the gateway closes the lease, or dies, the worker is killed.

Jobs are sent as pickles, as a worker trusts its gateway. A reply is never one: it is a `HEADER`,
then MessagePack.
"""

import encodings
import gc
import importlib
import os
import pickle
import pkgutil
import selectors
import signal
import socket
import struct
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any, BinaryIO, NoReturn

import msgspec

from sandbox.workers.confinement import Confinement
from schemas.errors import ToolError

#: The status, and the size of what follows.
HEADER = struct.Struct(">BQ")
MAX_MESSAGE_CHARS = 1000


class Status(IntEnum):
    """What a reply holds."""

    #: The function's result. A worker's first is its `Protections`.
    RETURNED = 0
    #: The code and message of a ToolError.
    REFUSED = 1
    #: The message of any other exception.
    FAILED = 2
    OUT_OF_MEMORY = 3


#: Requests are padded to this size, which keeps them apart on a stream.
REQUEST_BYTES = 512
_WORKER_SOCKET = 3


def main() -> None:
    control = socket.socket(fileno=0)
    confinement = Confinement()
    _load_codecs()
    preloaded: set[Callable[[], object] | None] = {None}
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    while True:
        # Leases come first, so that a worker's memory is free before its successor starts.
        if ended := [key for key, _ in selector.select() if key.fileobj is not control]:
            for key in ended:
                _end(selector, key)
            continue
        request, descriptors, _, _ = socket.recv_fds(control, REQUEST_BYTES, 2)
        if not request:
            break
        channel, lease = descriptors
        try:
            function, preload, memory = pickle.loads(request)
            if preload not in preloaded:
                preload()
                preloaded.add(preload)
                gc.freeze()  # or a worker's collector would copy every page that it shares
            if (pid := os.fork()) == 0:
                _work(channel, function, confinement, memory)
            selector.register(lease, selectors.EVENT_READ, pid)
        except Exception:
            traceback.print_exc()
            os.close(lease)
        os.close(channel)
    selector.unregister(control)
    for key in list(selector.get_map().values()):
        _end(selector, key)
    os._exit(0)


def _load_codecs() -> None:
    """Import every codec now. Python would at its first use, when a worker can open no file."""
    for codec in pkgutil.iter_modules(encodings.__path__):
        with suppress(ImportError):  # some are for Windows
            importlib.import_module(f"encodings.{codec.name}")


def _end(selector: selectors.BaseSelector, lease: selectors.SelectorKey) -> None:
    """Kill a worker. It is reaped only here, so its id can't have passed to another process."""
    os.kill(lease.data, signal.SIGKILL)
    os.waitpid(lease.data, 0)
    selector.unregister(lease.fd)
    os.close(lease.fd)


def _work(
    channel: int, function: Callable[..., object], confinement: Confinement, memory: int
) -> NoReturn:
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):  # the control socket and the gateway's log
            os.dup2(null, standard)
        os.dup2(channel, _WORKER_SOCKET)
        os.closerange(_WORKER_SOCKET + 1, max(map(int, os.listdir("/dev/fd"))) + 1)
        with open(_WORKER_SOCKET, "rb") as requests, open(_WORKER_SOCKET, "wb") as replies:
            _send(replies, Status.RETURNED, msgspec.msgpack.encode(confinement.enter(memory)))
            while requests.peek(1):
                status, payload = _run(function, requests)
                _send(replies, status, payload)
                if status not in (Status.RETURNED, Status.REFUSED):
                    break
    finally:
        os._exit(0)


def _run(function: Callable[..., object], requests: BinaryIO) -> tuple[Status, bytes]:
    value: Any
    try:
        return Status.RETURNED, msgspec.msgpack.encode(function(*pickle.load(requests)))
    except ToolError as error:
        status, value = Status.REFUSED, (error.code, str(error)[:MAX_MESSAGE_CHARS])
    except MemoryError:
        status, value = Status.OUT_OF_MEMORY, None
    except BaseException as error:  # a panic in a Rust library is no Exception
        status, value = Status.FAILED, f"{type(error).__name__}: {error!s:.200}"
    return status, msgspec.msgpack.encode(value)


def _send(replies: BinaryIO, status: Status, payload: bytes) -> None:
    replies.write(HEADER.pack(status, len(payload)))
    replies.write(payload)
    replies.flush()
