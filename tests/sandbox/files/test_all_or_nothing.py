"""Whatever happens to a transfer, its target is the old file or one whole new one."""

import base64
import hashlib
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.in_box import replacement
from tests.harness import RpcFailure, run_gateway, wait_for
from tests.sandbox.files.drafts import drafts_in_boxes

MB = 1024 * 1024


def piece(data, offset=0, size=6, path="a", **more):
    encoded = base64.b64encode(data).decode()
    return {"path": path, "data": encoded, "offset": offset, "size": size, **more}


def send(client, *arguments, **more):
    return client.call("file:upload", **piece(*arguments, **more))


def refusal(client, *arguments, **more):
    return client.error("file:upload", **piece(*arguments, **more))


def join(gateway, client):
    return gateway.connect(f"session={client.call('session:info')['id']}")


def test_only_the_last_piece_replaces_the_file(gateway, client):
    client.sh("echo old > real; chmod 600 real; ln -s real a")
    assert send(client, b"ab") == {"path": "/workspace/real", "size": 2}
    assert send(client, b"cd", 2) == send(client, b"cd", 2)
    assert "next `offset` is 4" in refusal(client, b"f", 5).message
    assert refusal(client, b"efg", 4).code == -32602
    assert client.sh("cat a; ls -A; chmod 750 real") == "old\na\nreal\n"
    assert send(client, b"def", 3) == {"path": "/workspace/real", "size": 6}
    assert client.sh("cat a; stat -c ' %a' real; readlink a") == "abcdef 750\nreal\n"
    assert not drafts_in_boxes(gateway)


def test_what_a_write_refuses_the_first_piece_does(client):
    client.sh("mkdir folder; mkfifo pipe; touch file")
    for path in ("folder", "pipe", "new/", "file/below", "/usr/x"):
        expected = client.error("file:write", path=path, content="")
        assert refusal(client, b"ab", path=path).message == expected.message


def test_folders_are_made_only_at_the_end(client):
    send(client, b"abc", path="x/y/a", mode=0o751)
    assert client.sh("ls -A") == ""
    send(client, b"def", 3, path="x/y/a", mode=0o751)
    assert client.sh("cat x/y/a; stat -c ' %a' x/y/a") == "abcdef 751\n"


@pytest.mark.parametrize("how", ["cancel", "drop", "leave", "close"])
def test_an_abandoned_upload_frees_its_draft(gateway, client, how):
    client.sh("echo old > a")
    with join(gateway, client) as guest:
        send(guest, b"abc")
        assert len(drafts_in_boxes(gateway)) == 1
        {
            "cancel": lambda: send(guest, b"", cancel=True),
            "drop": guest.drop,
            "leave": guest.socket.close,
            "close": lambda: guest.call("session:close", resource="file"),
        }[how]()
        wait_for(lambda: not drafts_in_boxes(gateway))
    assert "Start again" in refusal(client, b"def", 3).message
    assert client.sh("cat a; ls -A") == "old\na\n"


def test_cancelling_a_piece_drops_the_upload(gateway, client):
    client.sh("echo old > a")
    send(client, b"abc", size=4 * MB)
    (supervisor,) = [
        p for p in gateway.boxed("python3") if f"/{p.pid}/" in str(drafts_in_boxes(gateway))
    ]
    supervisor.suspend()  # so that the piece can't finish first
    try:
        call = client.start("file:upload", **piece(bytes(4 * MB - 3), 3, 4 * MB))
        client.call("call:cancel", id=call)
        assert client.failure(call).code == -32800
    finally:
        supervisor.resume()
    wait_for(lambda: not drafts_in_boxes(gateway))
    assert client.sh("cat a; ls -A") == "old\na\n"


@pytest.mark.parametrize("apart_by", ["socket", "id"])
def test_uploads_to_one_path_each_arrive_whole(gateway, client, disk, apart_by):
    with join(gateway, client) as guest:
        other, more = (guest, {}) if apart_by == "socket" else (client, {"id": "2"})
        send(client, b"AAA")
        send(other, b"BBB", **more)
        send(client, b"aaa", 3)
        assert disk["a"] == b"AAAaaa"
        send(other, b"bbb", 3, **more)
        assert disk["a"] == b"BBBbbb"


@settings(max_examples=60)
@given(
    contents=st.lists(st.text("xy", min_size=3, max_size=3), min_size=2, max_size=2),
    turns=st.permutations([0, 0, 0, 1, 1, 1]),
)
def test_uploads_that_cant_be_told_apart_are_never_mixed(gateway, contents, turns):
    with gateway.connect() as client:
        client.call("file:write", path="a", content="old")
        offsets, expected = [0, 0], "old"
        for turn in turns:
            offset = offsets[turn]
            offsets[turn] += 1
            with suppress(RpcFailure):
                if send(client, contents[turn][offset].encode(), offset, 3)["size"] == 3:
                    expected = contents[turn]
            assert client.call("file:read", path="a")["content"] == expected


def test_unfinished_uploads_are_limited_in_number(client):
    for number in range(128):
        send(client, b"a", id=str(number))
    assert refusal(client, b"a").code == -32004
    send(client, b"", id="0", cancel=True)
    send(client, b"a")


def test_a_full_disk_and_a_long_pause_each_drop_the_upload(tmp_path):
    config = {
        "box": {"limits": {"disk_mb": 8}},
        "resources": {"bash": {}, "file": {"config": {"upload_timeout": 2}}},
    }
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        client.sh("echo old > a")
        with pytest.raises(RpcFailure, match=r"-32004.*disk_mb"):
            for offset in range(0, 64 * MB, MB):
                send(client, bytes(MB), offset, 64 * MB)
        assert not drafts_in_boxes(gateway)
        send(client, bytes(4 * MB), 0, 5 * MB)  # there is room again
        wait_for(lambda: not drafts_in_boxes(gateway))
        assert refusal(client, bytes(MB), 4 * MB, 5 * MB).code == -32002
        assert client.sh("cat a; ls -A") == "old\na\n"


def test_parameters_that_make_no_sense_are_refused(client):
    for more in ({"id": "1"}, {"mode": 0o600}, {"cancel": True}, {"type": "directory"}):
        assert refusal(client, b"abc", size=None, **more).code == -32602
    assert client.sh("ls -A") == ""


def download_during(gateway, client, command):
    """Return the socket and the call of a download that stalled while `command` ran."""
    client.sh("head -c 64M /dev/zero > a; touch -r a stamp")
    reader = gateway.connect(f"session={client.call('session:info')['id']}", max_queue=1)
    call = reader.start("file:download", path="a")
    reader.next_event(call)
    client.sh(command)
    return reader, call


@pytest.mark.parametrize(
    "change",
    [
        "truncate -s 1M a",
        "head -c 65M /dev/urandom > b; dd if=b of=a conv=notrunc",
        "echo x | dd of=a conv=notrunc; echo more >> a",
        "head -c 64M /dev/zero > a",
        "echo x | dd of=a conv=notrunc; touch -r stamp a",
    ],
)
def test_a_file_that_changes_fails_its_download(gateway, client, change):
    reader, call = download_during(gateway, client, change)
    with reader:
        assert "/workspace/a changed while" in reader.failure(call).message


MAPPER = """
import mmap
memory = mmap.mmap((file := open("a", "r+b")).fileno(), 0)
memory[0] = memory[-1] = 1  # from now on, writing to these pages changes no date
open("done", "w").close()
open("go").read()
memory[0] = memory[-1] = 2
"""


def test_a_file_that_changes_through_memory_fails_its_download(gateway, client):
    client.sh("truncate -s 64M a; mkfifo go done")
    client.sh("cat > mapper.py; python3 mapper.py & cat done", stdin=MAPPER)
    with gateway.connect(f"session={client.call('session:info')['id']}", max_queue=1) as reader:
        call = reader.start("file:download", path="a")
        reader.next_event(call)
        client.sh(": > go; wait")
        assert "/workspace/a changed while" in reader.failure(call).message


@pytest.mark.parametrize("change", ["rm a", "echo new > b; mv b a"])
def test_a_file_that_is_deleted_or_replaced_still_comes_whole(gateway, client, change):
    reader, call = download_during(gateway, client, change)
    with reader:
        assert reader.finish(call)["size"] == 64 * MB


def test_a_file_that_is_appended_to_comes_as_it_was_at_the_start(gateway, client):
    reader, call = download_during(gateway, client, "echo more >> a")
    with reader:
        result = reader.finish(call)
    assert result["size"] == 64 * MB
    assert result["sha256"] == hashlib.sha256(bytes(64 * MB)).hexdigest()


def test_a_busy_log_can_be_downloaded(client):
    client.sh("seq 100000 > log; (for i in $(seq 2000000); do echo $i; done >> log) &>/dev/null &")
    wait_for(lambda: int(client.sh("stat -c %s log")) > 600_000)
    result = client.call("file:download", path="log")
    assert client.sh(f"head -c {result['size']} log | sha256sum").startswith(result["sha256"])


def test_the_last_piece_may_come_again_and_changes_nothing(client, disk):
    send(client, b"abc")
    finished = send(client, b"def", 3)
    client.sh("echo edited > a")
    assert send(client, b"def", 3) == finished
    assert "has finished" in refusal(client, b"xyz", 3).message
    assert disk["a"] == b"edited\n"
    send(client, b"ABC")  # the same path and size, anew
    send(client, b"def", 3)
    assert disk["a"] == b"ABCdef"


def test_a_file_of_proc_comes_though_it_claims_no_size(client):
    assert client.call("file:download", path="/proc/meminfo")["size"] > 100


def test_an_edit_does_not_undo_what_a_program_wrote_meanwhile(client):
    client.sh("echo needle > a; seq 4000000 >> a")
    client.sh("(while [ ! -e stop ]; do echo more >> a; sleep 0.001; done) &> /dev/null &")
    wait_for(lambda: client.sh("tail -1 a") == "more\n")
    failure = client.error("file:edit", path="a", old="needle", new="thread")
    assert "changed while" in failure.message
    assert client.sh("touch stop; head -1 a; ls -A") == "needle\na\nstop\n"


WATCH = """python3 -c '
import ctypes, os, struct
libc = ctypes.CDLL(None)
fd = libc.inotify_init()
libc.inotify_add_watch(fd, b".", 0x3C0)  # moved from, moved to, created, deleted
print("ready", flush=True)
name = None
while name != b"stop":
    data = os.read(fd, 65536)
    while data and name != b"stop":
        _, mask, _, length = struct.unpack_from("iIII", data)
        name, data = data[16 : 16 + length].rstrip(bytes(1)), data[16 + length :]
        if name == b"a":
            print(hex(mask))
'"""


def test_a_program_that_watches_a_file_hears_last_that_it_arrived(client):
    client.sh("echo old > a")
    watching = client.start("bash:run", command=WATCH)
    client.next_event(watching)
    client.call("file:write", path="a", content="new")
    client.call("file:write", path="stop", content="")
    assert client.finish(watching)["stdout"].split()[-1] == "0x80"
    assert client.sh("cat a; ls -A") == "newa\nstop\n"


def test_a_file_in_a_mounted_folder_is_replaced_by_a_plain_rename(tmp_path):
    """It outlives the box, and only a rename makes ext4 keep it whole through a crash."""
    (folder := tmp_path / "mounted").mkdir()
    folder.chmod(0o777)
    mounts = [{"source": str(folder), "target": "/data", "writable": True}]
    config = {"box": {"mounts": mounts}, "resources": {"bash": {}, "file": {}}}
    with run_gateway(tmp_path / "gateway", config) as gateway, gateway.connect() as client:
        client.sh("cd /data; echo old > a")
        watching = client.start("bash:run", command=WATCH)
        client.next_event(watching)
        send(client, b"new", path="/data/a")
        assert os.listdir(folder) == ["a"]
        send(client, b"est", 3, path="/data/a")
        client.call("file:write", path="/data/stop", content="")
        assert client.finish(watching)["stdout"].split() == ["ready", "0x80"]
        assert (folder / "a").read_text() == "newest"


def test_a_draft_that_must_have_a_name_is_private_and_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(replacement, "_UNNAMED", 0)  # as on NFS
    (target := tmp_path / "a").write_text("old")
    target.chmod(0o640)
    with suppress(InterruptedError), replacement.Replacement(str(target)) as draft:
        draft.write(b"lost")
        assert [path.stat().st_mode & 0o777 for path in tmp_path.glob(".towline-*")] == [0o600]
        raise InterruptedError
    assert (target.read_text(), os.listdir(tmp_path)) == ("old", ["a"])
    with replacement.Replacement(str(target)) as draft:
        draft.write(b"new")
    assert (target.read_text(), os.listdir(tmp_path)) == ("new", ["a"])
    assert target.stat().st_mode & 0o777 == 0o640
