"""A box's files on disk: their limit, and their end. Every filler here stops by itself."""

import base64
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.harness import alive, run_gateway, towline_command, wait_for
from tests.rigs import needs
from tests.sandbox.limits.hosts import as_ordinary_user, stop_wrapped

MB = 2**20
RESOURCES = {"bash": {}, "file": {}, "code": {}}
#: 16 MB at a time, slowly enough for any machine's checks, up to 1 GB.
STEADY_FILLER = "(for n in {1..64}; do head -c 16M /dev/zero > part$n || exit; sleep 0.05; done)"


def serve(directory, disk_mb, **options):
    config = {"box": {"provider": "bubblewrap", "limits": {"disk_mb": disk_mb}}}
    return run_gateway(directory, config | {"resources": RESOURCES}, **options)


@pytest.fixture(scope="module", params=["as ourselves", "as an ordinary user"])
def gateway(request):
    directory = Path(tempfile.mkdtemp(prefix="towline-test-"))
    try:
        command = as_ordinary_user(directory) if "ordinary" in request.param else None
        with serve(directory, 32, command=command or towline_command()) as running:
            yield running
            if command:
                stop_wrapped(running)
    finally:
        shutil.rmtree(directory)


def stored(gateway, name):
    return list(gateway.directory.glob(f"data/towline/boxes/*/*/workspace/{name}"))


def megabytes_used(client):
    return int(client.sh("du -sm /workspace | cut -f 1"))


@pytest.mark.parametrize("path", ["fill", "/tmp/fill", "~/fill", "/dev/shm/fill"])
def test_a_filler_is_stopped_and_the_room_that_it_makes_can_be_used_at_once(gateway, client, path):
    client.sh("V=kept")
    assert client.bash(f"head -c 100M /dev/zero > {path}")["limit"] == "disk"
    assert int(client.sh(f"stat -c %s {path}")) <= 32 * MB
    with gateway.connect() as neighbour:
        neighbour.sh("head -c 20M /dev/zero > own")
    assert client.sh(f"rm {path}; head -c 4M /dev/zero > {path} && echo $V") == "kept\n"
    assert client.bash("false")["limit"] is None


def test_a_filler_is_named_though_it_is_silent_or_tidy(client):
    assert client.bash("head -c 100M /dev/zero > a; rm a")["limit"] == "disk"
    assert client.bash("{ head -c 100M /dev/zero > a; } 2> /dev/null")["limit"] == "disk"


@pytest.mark.parametrize(
    "filler",
    [
        STEADY_FILLER,
        f"mkdir -p hidden/in; cd hidden/in; chmod 0 ..; {STEADY_FILLER}",
        "ulimit -f unlimited; for n in {1..64}; do "
        "(ulimit -f unlimited; head -c 16M /dev/zero > part$n); sleep 0.05; done",
        "seq 300000 | xargs touch",
        "for n in {1..20000}; do head -c 50K /dev/zero > small$n; done",
        """python3 -c 'import tempfile, time
kept = [tempfile.TemporaryFile() for _ in range(64)]
for file in kept: file.write(bytes(2**24)); file.flush(); time.sleep(0.05)'""",
    ],
    ids=["steady", "unreadable", "lifts its limit", "empty files", "small files", "nameless files"],
)
def test_every_kind_of_filler_is_stopped(client, filler):
    client.sh("echo kept > a")
    result = client.bash(filler)
    assert (result["exit_code"] != 0, result["limit"]) == (True, "disk")
    assert client.call("file:read", path="a")["content"] == "kept\n"


def test_a_cell_that_fills_the_disk_keeps_its_variables(client):
    client.call("code:run", code="kept = 42")
    assert client.call("code:run", code="open('a', 'wb').write(bytes(2**26))")["limit"] == "disk"
    assert client.call("code:run", code="kept")["value"] == "42"


def test_a_write_to_a_full_disk_names_the_limit_and_loses_nothing(client):
    client.bash("echo old > a; head -c 100M /dev/zero > fill")
    large = "x" * MB
    for failure in (
        client.error("file:write", path="a", content=large),
        client.error("file:edit", path="a", old="old", new=large),
        client.error("file:upload", path="a", data=base64.b64encode(large.encode()).decode()),
    ):
        assert (failure.code, "32 MB (box.limits.disk_mb)" in failure.message) == (-32004, True)
    assert client.sh("cat a; ls -A; rm fill") == "old\na\nfill\n"
    client.call("file:write", path="a", content=large)


def test_room_is_noticed_though_a_neighbour_takes_as_much(gateway, client):
    client.bash("head -c 100M /dev/zero > large")
    assert client.error("file:write", path="a", content="x" * MB).code == -32004
    [large] = stored(gateway, "large")
    large.rename(gateway.directory / "taken")  # the host's free space stays as it is
    client.call("file:write", path="a", content="x" * MB)


def test_a_limit_too_large_to_bound_each_file_holds_by_checks(tmp_path):
    with serve(tmp_path, 300) as gateway, gateway.connect() as client:
        client.sh("truncate -s 100G sparse")
        assert client.bash(STEADY_FILLER)["limit"] == "disk"
        assert 300 <= megabytes_used(client) < 700
        client.sh("rm part*; head -c 100M /dev/zero > again")


def test_a_fast_writer_is_held_back_while_its_many_files_are_counted(tmp_path):
    with serve(tmp_path, 500) as gateway, gateway.connect() as client:
        client.sh("mkdir many; (cd many; seq 60000 | xargs touch)")
        assert client.bash("head -c 3G /dev/zero > big")["limit"] == "disk"
        assert int(client.sh("stat -c %s big")) < 1000 * MB
        client.sh("rm big && head -c 1M /dev/zero > small")


def test_files_that_are_mapped_and_deleted_count(tmp_path):
    needs.root("look at another process's mapped files")
    filler = """python3 -c 'import ctypes, os, time
for _ in range(60):
    file = os.open("a", os.O_RDWR | os.O_CREAT)
    open(file, "wb", closefd=False).write(bytes(8 << 20))
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 1, 1, file, ctypes.c_long(0))
    os.close(file); os.unlink("a"); time.sleep(0.05)'"""
    with serve(tmp_path, 32) as gateway, gateway.connect() as client:
        assert client.bash(filler)["limit"] == "disk"


def test_files_go_with_their_session_whatever_their_modes_and_depth(gateway):
    with gateway.connect() as client:
        client.sh("mkdir -p locked/in; touch locked/in/a; chmod 0 locked/in locked")
        client.sh("(for _ in {1..30}; do mkdir $(printf %0200d 0); cd $_; done)")
        (locked,) = stored(gateway, "locked")
    wait_for(lambda: not os.path.lexists(locked.parent.parent))


def test_files_go_when_the_gateway_is_killed(tmp_path):
    with serve(tmp_path, 300) as gateway, gateway.connect() as client:
        client.sh("touch mine; while :; do touch busy$((RANDOM % 100)); done &")
        assert stored(gateway, "mine")
        gateway.process.kill()
        wait_for(lambda: not list(tmp_path.glob("data/towline/boxes/*")))


def test_files_go_when_the_gateway_stops_and_a_dead_ones_at_the_next_start(tmp_path):
    (left := tmp_path / "data/towline/boxes/towline-box-0123/1/workspace").mkdir(parents=True)
    with serve(tmp_path, 300) as gateway, gateway.connect() as client:
        client.sh("touch mine")
        assert not left.exists()
        with serve(tmp_path / "other", 300, env={"XDG_DATA_HOME": str(tmp_path / "data")}):
            assert client.sh("ls") == "mine\n"
        processes = gateway.descendants()
    assert not list(tmp_path.glob("data/towline/boxes/*")) and not alive(processes)
