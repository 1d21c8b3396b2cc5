"""Bad neighbours beside bystanders, who must lose nothing and still be answered quickly.

Each neighbour's abuse is bounded, and it is repeated in new sessions until the time is up.
"""

import io
import multiprocessing
import os
import random
import time
from contextlib import ExitStack, suppress

import PIL.Image

from tests.benchmarks.measure import Session, p99
from tests.harness import RpcFailure

BYSTANDERS = 6
#: Milliseconds, for a bystander's `echo hi` at the 99th percentile.
TARGET = 20
LIMITS = {"memory_mb": 1024, "disk_mb": 512}


def png(mode, side, data=None):
    file = io.BytesIO()
    size = (side, side)
    (PIL.Image.frombytes(mode, size, data) if data else PIL.Image.new(mode, size)).save(file, "PNG")
    return file.getvalue()


def fill_disk(client):
    result = client.bash("for n in {1..20}; do head -c 100M /dev/zero > part$n || break; done")
    assert result["limit"] == "disk", result


def fill_memory(client):
    result = client.call("code:run", code="kept = [b'x' * 2**24 for _ in range(128)]")
    assert result["limit"] == "memory", result


def spin(client):
    client.bash("for _ in {1..24}; do while :; do :; done & done; wait", timeout=5)


def spin_in_a_page(client):
    worker = "new Worker(URL.createObjectURL(new Blob(['for (;;);'])))"
    client.call("file:write", path="spin.html", content=f"<script>{f'{worker};' * 24}</script>")
    client.call("browser:navigate", url="spin.html")
    time.sleep(5)


def read_huge_images(client):
    client.sh("cp /pictures/huge.png .")
    for call in [client.start("file:read", path="huge.png") for _ in range(2)]:
        try:
            client.finish(call)
        except RpcFailure as failure:
            assert failure.code == -32004, failure


def stall(client):
    client.sh("cp /pictures/noise.png .")
    client.start("bash:run", command="yes", timeout=5)
    for _ in range(1000):
        client.start("file:read", path="noise.png")
    time.sleep(5)


ABUSES = (fill_disk, fill_memory, spin, spin_in_a_page, read_huge_images, stall)


def make_pictures(directory):
    """Fill the folder that the gateway's configuration mounts at /pictures."""
    directory.mkdir()
    (directory / "huge.png").write_bytes(png("RGBA", 8900, bytes(range(256)) * (8900**2 // 64 + 1)))
    (directory / "noise.png").write_bytes(png("RGB", 460, os.urandom(3 * 460**2)))


def misbehave(gateway, deadline, seed):
    chance = random.Random(seed)
    while time.monotonic() < deadline:
        for abuse in chance.sample(ABUSES, len(ABUSES)):
            client = gateway.connect(max_queue=1, close_timeout=1)
            try:
                if time.monotonic() < deadline:
                    abuse(client)
            finally:
                client.drop()


def run(gateway, seconds):
    """Print what bystanders saw, and return whether all was well."""
    deadline = time.monotonic() + seconds
    # In processes of their own, so that their clients don't delay the bystanders'.
    fork = multiprocessing.get_context("fork")
    neighbours = [fork.Process(target=misbehave, args=[gateway, deadline, n]) for n in range(3)]
    for neighbour in neighbours:
        neighbour.start()
    with ExitStack() as stack:
        bystanders = [stack.enter_context(Session(gateway)) for _ in range(BYSTANDERS)]
        for number, session in enumerate(bystanders):
            session.call("bash:run", command=f"echo {number} > kept; V={number}; sleep 9999 &")
            session.call("code:run", code=f"kept = {number}")
        taken = []
        while time.monotonic() < deadline:
            for session in bystanders:
                began = time.perf_counter()
                assert session.call("bash:run", command="echo hi")["stdout"] == "hi\n"
                taken.append((time.perf_counter() - began) * 1000)
                time.sleep(0.01)
        intact = 0
        for number, session in enumerate(bystanders):
            with suppress(AssertionError):  # an error in place of a result
                shell = session.call("bash:run", command="cat kept; kill -0 $! && echo $V")
                cell = session.call("code:run", code="kept")
                intact += (shell["stdout"], cell["value"]) == (f"{number}\n" * 2, str(number))
    for neighbour in neighbours:
        neighbour.join()
    stopped = not any(neighbour.exitcode for neighbour in neighbours)
    print(f"  bystanders that lost nothing: {intact} of {BYSTANDERS}")
    print(f"  their `echo hi`, p99 of {len(taken)}: {p99(taken):.1f} ms (at most {TARGET})")
    print(f"  every neighbour was told of its limit: {stopped}")
    return intact == BYSTANDERS and p99(taken) <= TARGET and stopped
