"""Functions for workers to run, and a plugin that runs them from inside a gateway."""

import ctypes
import mmap
import os
import pickle
import resource
import socket
import time
from pathlib import Path

from sandbox.server.backends.tools import register_api_tool
from sandbox.workers import run_in_worker
from sandbox.workers.fork_server import HEADER

LIBC = ctypes.CDLL(None, use_errno=True)
PTRACE_SEIZE = 0x4206
memory = []


def read(path):
    return Path(path).read_bytes().decode(errors="replace")


def write(path):
    Path(path).write_text("from a worker")


def delete(path):
    os.unlink(path)


def connect(address):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    with socket.socket(family) as client:
        client.connect(address if isinstance(address, str) else ("127.0.0.1", address))


def signal(pid):
    os.kill(pid, 0)


def trace(pid):
    if LIBC.ptrace(PTRACE_SEIZE, pid, None, None):
        raise OSError(ctypes.get_errno(), "ptrace")


def fork(_):
    if os.fork() == 0:
        os._exit(0)


def lift_limit(_):
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def environment(_):
    return str(dict(os.environ))


def remember(mark):
    memory.append(mark)
    return memory


def pid(_):
    return os.getpid()


def sleep(seconds):
    time.sleep(seconds)


def take(size):
    """Untouched pages cost nothing. They are shared ones, which not every kind of limit counts."""
    try:
        return len(mmap.mmap(-1, size))
    except OSError:
        raise MemoryError from None


def crash(_):
    os.abort()


def forge(kind):
    """Write a reply as a worker might that its input had taken over."""
    payload = pickle.dumps(["a pickle"])
    replies = {
        "pickle": HEADER.pack(0, len(payload)) + payload,
        "huge": HEADER.pack(0, 2**60),
        "status": HEADER.pack(99, 0),
        "deep": HEADER.pack(0, 50_000) + b"\x91" * 50_000,
    }
    os.write(3, replies[kind])
    time.sleep(60)


def attempt(name, argument):
    try:
        return {"result": globals()[name](argument)}
    except (OSError, ValueError) as error:
        return {"refused": str(error)}


@register_api_tool("job")
async def job(name: str, argument: str | int | float | None = None, timeout: float = 60) -> dict:
    """Run one of this module's functions in a worker."""
    return await run_in_worker(
        attempt, name, argument, returns=dict, max_bytes=2**20, timeout=timeout, doing="The job"
    )
