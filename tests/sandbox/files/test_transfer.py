import base64
import hashlib
import random
import time
from contextlib import suppress

import psutil
import pytest

MB = 1024 * 1024


def upload(client, data, offset=0):
    return client.call("file:upload", path="a", data=base64.b64encode(data).decode(), offset=offset)


@pytest.mark.parametrize("size", [0, 1, 128 * 1024, 3 * MB + 1])
def test_bytes_go_and_come_exactly(client, size):
    data = random.Random(size).randbytes(size)
    sha256 = hashlib.sha256(data).hexdigest()
    assert upload(client, data) == {"path": "/workspace/a", "size": size}
    assert client.sh("sha256sum < a").split()[0] == sha256
    call = client.start("file:download", path="a")
    mode = int(client.sh("stat -c %a a"), 8)
    assert client.finish(call) == {
        "path": "/workspace/a",
        "size": size,
        "sha256": sha256,
        "mode": mode,
    }
    assert b"".join(base64.b64decode(event["data"]) for event in client.events(call)) == data


def test_pieces_may_be_sent_again_but_leave_no_gap(client, disk):
    upload(client, b"a longer, older file")
    upload(client, b"abc")
    assert upload(client, b"def", 3)["size"] == upload(client, b"def", 3)["size"] == 6
    assert (
        "next `offset` is 6" in client.error("file:upload", path="a", data="AA==", offset=7).message
    )
    assert client.error("file:upload", path="a", data="not base64!").code == -32602
    assert disk["a"] == b"abcdef"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("megabytes", [128, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_large_file_moves_in_flat_memory(gateway, client, megabytes):
    client.sh("true")
    processes = [psutil.Process(gateway.process.pid), *gateway.boxed("python3")]

    def memory():
        total = 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # an earlier test's box
                total += process.memory_info().rss
        return total

    before, peak, sent, received = memory(), 0, hashlib.sha256(), hashlib.sha256()
    for index in range(megabytes):
        piece = index.to_bytes(4, "big") * (MB // 4)
        sent.update(piece)
        upload(client, piece, index * MB)
    call, size = client.start("file:download", path="a"), 0
    time.sleep(0.5)  # a client that is slow to read
    while size < megabytes * MB:
        chunk = base64.b64decode(client.next_event(call)["data"])
        received.update(chunk)
        size += len(chunk)
        peak = max(peak, memory())
    assert client.finish(call)["sha256"] == sent.hexdigest() == received.hexdigest()
    assert peak - before < 48 * MB
