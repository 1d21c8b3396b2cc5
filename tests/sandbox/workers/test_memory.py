"""Large input, which must not make the gateway itself large."""

import base64
import gzip
import io
import struct
import zlib
from contextlib import ExitStack
from pathlib import Path

import anyio
import PIL.Image
import pytest

from sandbox.content.documents import html_to_markdown
from sandbox.content.images import fit_image
from sandbox.server.backends.tools import visit
from sandbox.workers.budget import Budget
from schemas.errors import OverLimit
from tests.harness import RpcFailure, run_gateway
from tests.sandbox.egress.origin import Origin

MIB = 2**20


def peak_memory(gateway):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def huge_png(side):
    """Opaque red RGBA, with a private chunk that makes it too long for a 1 MiB frame."""
    packer, row = zlib.compressobj(1), b"\0" + b"\xff\0\0\xff" * side
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = b"IHDR" + struct.pack(">II5B", side, side, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        for chunk in (header, b"IDAT" + pixels, b"prVt" + bytes(MIB), b"IEND")
    )


@pytest.mark.slow
def test_four_sessions_read_a_huge_picture(tmp_path):
    png = huge_png(8900)
    config = {"resources": {"bash": {}, "file": {}}}
    with run_gateway(tmp_path, config) as gateway, ExitStack() as stack:
        clients = [stack.enter_context(gateway.connect()) for _ in range(4)]
        for client in clients:
            client.sh("base64 -d > huge.png", stdin=base64.b64encode(png).decode())
        before = peak_memory(gateway)
        for client, call in [(each, each.start("file:read", path="huge.png")) for each in clients]:
            try:
                image = client.finish(call, timeout=110)["image"]
            except RpcFailure as failure:  # on a small host
                assert failure.code == -32004 and "memory" in failure.message
            else:
                picture = PIL.Image.open(io.BytesIO(base64.b64decode(image["data"])))
                picture.draft("RGB", (100, 100))
                assert picture.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=3)
        assert peak_memory(gateway) - before < 64 * MIB


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_many_large_visits_at_once(tmp_path, packed):
    body = bytes(24 * MIB)  # which is binary, and so refused once it is all there
    reply = (gzip.compress(body), 200, {"Content-Encoding": "gzip"}) if packed else (body,)
    with Origin(lambda request: request.reply(*reply)) as site:
        network = {"mode": "allowlist", "allow": [site.authority]}
        config = {"box": {"network": network}, "apis": {"visit": {}}}
        with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
            client.error("visit", url=site.url)
            before = peak_memory(gateway)
            for call in [client.start("visit", url=site.url) for _ in range(24)]:
                assert "binary data" in client.failure(call).message
            # It takes about 150 MiB. The 16 downloads under way would take 384 if all were held.
            assert peak_memory(gateway) - before < 240 * MIB


def test_the_session_that_keeps_most_documents_loses_one(monkeypatch):
    monkeypatch.setattr(visit, "MAX_KEPT_BYTES", 10_000)
    modest, greedy = visit.SessionState(), visit.SessionState()
    modest.keep("old", visit.Page("", "", "a" * 2000))
    for url in "abc":
        greedy.keep(url, visit.Page("", "", "a" * 3000))
    assert (list(modest.kept), list(greedy.kept)) == (["old"], ["b", "c"])


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(Budget, "of_this_host", lambda: Budget.of(1024 * MIB, 2))


@pytest.mark.parametrize(
    ("kind", "options"), [("WEBP", {"method": 0}), ("JPEG", {"progressive": True}), ("PNG", {})]
)
def test_a_picture_too_large_for_a_small_worker_is_not_called_damaged(small_host, kind, options):
    PIL.Image.new("RGB", (3000, 2600), "red").save(file := io.BytesIO(), kind, **options)
    data = file.getvalue() + bytes(MIB)
    assert anyio.run(fit_image, data, MIB).width == 3000


def test_nor_is_a_long_page(small_host):
    document = anyio.run(html_to_markdown, "<p>High <b>tide</b>" * 40_000)
    assert document.text.count("High **tide**") == 40_000


def test_a_picture_too_large_for_any_worker_is_over_a_limit(small_host):
    with pytest.raises(OverLimit, match="160 MiB of memory"):
        anyio.run(fit_image, huge_png(8900), MIB)
