import base64
import io
import os
from types import SimpleNamespace

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.server.backends.resources.files.in_box import read
from tests.harness import run_gateway, wait_for


def pages(client, path, **params):
    position = {}
    while position is not None:
        page = client.call("file:read", path=path, **params, **position)
        assert page["truncated"] == (page["next"] is not None)
        position = page["next"]
        yield page["content"]


@pytest.mark.parametrize("content", ["", "\n", "no final newline", "a\r\nb\r\n", "测试 é 🙂\n"])
def test_text_comes_back_as_it_was_written(client, disk, content):
    written = client.call("file:write", path="./new/dir/a.txt", content=content)
    assert written == {"path": "/workspace/new/dir/a.txt", "size": len(content.encode())}
    assert disk["new/dir/a.txt"] == content.encode()
    assert list(pages(client, "new/dir/a.txt")) == [content]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding_and_is_not_text(client, disk, encoding):
    disk["a"] = "\ufeffcafé\n测\n".encode(encoding)
    page = client.call("file:read", path="a")
    assert (page["content"], page["encoding"], page["note"]) == ("café\n测\n", encoding, None)


def test_another_encoding_is_pointed_out_and_can_be_named(client, disk):
    disk["a"] = "café\n".encode("cp1252")
    page = client.call("file:read", path="a")
    assert page["content"] == "caf\ufffd\n"
    assert "`encoding`" in page["note"]
    assert client.call("file:read", path="a", encoding="cp1252")["content"] == "café\n"
    for wrong in ("klingon", "zlib"):
        assert wrong in client.error("file:read", path="a", encoding=wrong).message


def test_lines_are_paged(client):
    client.sh("seq 500000 > a")
    page = client.call("file:read", path="a")
    assert page["content"].splitlines() == [str(n) for n in range(1, 2001)]
    assert page["next"] == {"offset": 2001, "column": 1}
    assert (
        client.call("file:read", path="a", offset=400_000, limit=2)["content"] == "400000\n400001\n"
    )
    assert client.call("file:read", path="a", offset=500_000)["next"] is None
    assert "ends before line 600000" in client.error("file:read", path="a", offset=600_000).message
    assert "no column 5" in client.error("file:read", path="a", column=5).message


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "shift_jis"])
def test_any_line_is_found_whichever_was_read_before(client, disk, newline, encoding):
    lines = [f"{n}{'測' * (n % 7)}{newline}" for n in range(1, 40_001)]
    disk["a"] = "".join(lines).encode(encoding)
    assert "".join(pages(client, "a", encoding=encoding, limit=777)) == "".join(lines)
    for n in 30_000, 30_001, 39_000, 9_000, 2, 40_000:
        page = client.call("file:read", path="a", encoding=encoding, offset=n, column=2, limit=1)
        assert page["content"] == lines[n - 1][1:]


def test_a_progress_bar_among_lines_is_one_line(client, disk):
    disk["a"] = b"start\n1%\r2%\rdone\nend\n"
    assert client.call("file:read", path="a", offset=3)["content"] == "end\n"


def test_paging_reads_no_part_many_times_and_notices_a_change(client):
    def bytes_read():
        return int(client.sh("awk '/^rchar/ {print $2}' /proc/$PPID/io"))

    def reading_on_is_cheap():
        before = bytes_read()
        for line in range(900_000, 910_000, 2000):
            assert (
                client.call("file:read", path="a", offset=line, limit=1)["content"] == f"{line}\n"
            )
        return bytes_read() - before < 10_000_000  # the file has 6.9 MB

    client.sh("seq 1000000 > a")
    wait_for(reading_on_is_cheap)
    client.sh("touch -r a date; printf 1x 1<> a; touch -r date a")  # two lines become one
    assert client.call("file:read", path="a", offset=902_000, limit=1)["content"] == "902001\n"


def test_paging_notices_a_change_that_leaves_no_date(client):
    client.sh("seq 1000000 > a; sleep 0.1")
    client.call("file:read", path="a", offset=900_000)
    joining_two_lines = "import mmap; m = mmap.mmap(0, 0); m[1] = m[0]"
    client.sh(f"python3 -c '{joining_two_lines}' <> a")
    assert client.call("file:read", path="a", offset=902_000, limit=1)["content"] == "902001\n"


@pytest.mark.parametrize(("now", "trusted"), [(1001.9, False), (1003, True)])
def test_a_date_in_whole_seconds_is_trusted_only_once_it_must_change(monkeypatch, now, trusted):
    """Not through a socket, as no such filesystem is at hand."""
    status = SimpleNamespace(st_dev=1, st_ino=1, st_ctime=1000.0, st_ctime_ns=1000 * 10**9)
    monkeypatch.setattr(read, "time", SimpleNamespace(time=lambda: now))
    file = SimpleNamespace(status=status, size=2**20, encoding="utf-8")
    assert bool(read._version(file)) == trusted


def test_one_huge_line_of_the_costliest_characters_is_paged_within_frames(client):
    content = "\x01🙂" * 150_000 + "\nend"
    client.call("file:write", path="a", content=content)
    assert "".join(pages(client, "a")) == content


def test_pages_always_add_up_to_the_file(tmp_path):
    config = {"resources": {"file": {"config": {"result_chars": 100}}}}
    line = st.builds(
        lambda text, times: text * times, st.text("a\r\né🙂", max_size=4), st.integers(0, 110)
    )
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:

        @settings(max_examples=60)
        @given(st.lists(line, max_size=6).map("\n".join), st.integers(1, 200))
        def check(content, limit):
            client.call("file:write", path="a", content=content)
            found = list(pages(client, "a", limit=limit))
            assert "".join(found) == content
            assert all(len(page) <= 100 and page.count("\n") <= limit for page in found)

        check()


def test_the_way_to_a_far_line_holds_up_nothing_else(client):
    client.sh("seq 5000 > a; truncate -s 1T a")
    reading = client.start("file:read", path="a", offset=10_000)
    assert client.sh("echo hi") == "hi\n"
    client.call("call:cancel", id=reading)
    assert client.failure(reading).code == -32800


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_an_image_is_read_as_one_whatever_its_name(client, disk, format):
    PIL.Image.new("RGB", (30, 20), "red").save(saved := io.BytesIO(), format)
    disk["picture"] = saved.getvalue()
    image = client.call("file:read", path="picture")["image"]
    assert (image["width"], image["height"]) == (30, 20)
    shown = PIL.Image.open(io.BytesIO(base64.b64decode(image["data"])))
    assert shown.get_format_mimetype() == image["mime"]
    assert shown.convert("RGB").getpixel((5, 5))[0] > 240


def test_a_large_image_is_made_to_fit_and_a_damaged_one_is_named(client, disk):
    PIL.Image.frombytes("RGB", (900, 700), os.urandom(900 * 700 * 3)).save(
        saved := io.BytesIO(), "PNG"
    )
    disk["noise.png"] = saved.getvalue()
    assert client.call("file:read", path="noise.png")["image"]["width"] > 400
    disk["torn.png"] = saved.getvalue()[:12]
    assert client.error("file:read", path="torn.png").code == -32001


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing", "No such file or directory: /workspace/missing"),
        ("/tmp", "Is a directory"),
        ("pipe", "Not a regular file"),
        ("/dev/zero", "Not a regular file"),
        ("loop", "Too many levels"),
        ("/bin/sh", "`encoding`"),
        ("a.PDF", "damaged"),
        ("a\0b", "null"),
    ],
)
def test_what_cannot_be_read_says_why(client, path, cause):
    client.sh("mkfifo pipe; ln -s loop loop; printf '%%PDF-1.7\\0' > a.PDF")
    assert cause in client.error("file:read", path=path).message


def test_a_write_keeps_the_mode_and_the_link_and_leaves_nothing_else(client):
    client.sh("echo old > run; chmod 751 run; ln -s run link; exec 7< run")
    client.call("file:write", path="link", content="new\n")
    assert (
        client.sh("stat -c %a run; readlink link; cat run; ls -A") == "751\nrun\nnew\nlink\nrun\n"
    )
    assert client.sh("cat <&7") == "old\n"  # whoever was reading it saw no mixture


def test_a_read_only_file_is_not_replaced(client, disk):
    client.sh("echo old > a; chmod 444 a")
    assert "read-only" in client.error("file:write", path="a", content="new").message
    assert disk["a"] == b"old\n"


def test_no_link_or_dots_reach_the_host(client, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("the host's")
    client.sh(f"ln -s {secret} link")
    for path in ("link", f"../..{secret}"):
        for method in ("file:read", "file:download"):
            assert "No such file" in client.error(method, path=path).message
    client.call("file:write", path="link", content="the box's")
    assert secret.read_text() == "the host's"


@pytest.mark.parametrize("content", ["a\nb", "a\nb\n"])
def test_reading_past_the_end_names_the_last_line(client, content):
    client.call("file:write", path="a", content=content)
    assert client.error("file:read", path="a", offset=9).message.endswith("at line 2.")


def test_lines_can_be_numbered(client, disk):
    for data, content in [(b"a\nb\rc\r\nd", "2: b\rc\r\n3: d"), (b"a\rb\rc\r", "2: b\r3: c\r")]:
        disk["f"] = data
        assert client.call("file:read", path="f", offset=2, line_numbers=True)["content"] == content
    client.sh("yes '' | head -n 100000 > blank")
    page = client.call("file:read", path="blank", limit=10**6, line_numbers=True)
    assert len(page["content"]) <= 50_000
    assert page["content"].endswith(f"\n{page['next']['offset'] - 1}: \n")
