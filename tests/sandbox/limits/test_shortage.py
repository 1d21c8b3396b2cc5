"""When the host runs short, whoever uses most is told, and bystanders lose nothing."""

import subprocess
from contextlib import ExitStack, contextmanager

import anyio
import pytest

from sandbox.boxes.disk.enforcement import DiskRules
from sandbox.boxes.disk.guard import DiskGuard
from sandbox.boxes.disk.in_box import usage
from sandbox.boxes.limits import Limits
from sandbox.boxes.linux.resource_group import ResourceGroup
from tests.harness import run_gateway, towline_command, wait_for
from tests.sandbox.limits.hosts import require_cgroups, small_disk, small_memory, until_fewer

CONFIG = {"box": {"provider": "bubblewrap"}, "resources": {"bash": {}, "code": {}, "file": {}}}


@contextmanager
def bystanders(gateway, count, megabytes=1):
    """Idle sessions, each with a file, a shell variable, a job and a Python variable of a size."""
    with ExitStack() as stack:
        clients = [stack.enter_context(gateway.connect()) for _ in range(count)]
        for client in clients:
            client.sh("echo kept > file; V=kept; sleep 300 &")
            client.call("code:run", code=f"kept = b'x' * {megabytes} * 2**20")
        yield clients
        for client in clients:
            assert client.sh("cat file; kill -0 $! && echo $V") == "kept\nkept\n"
            assert client.call("code:run", code="len(kept) // 2**20")["value"] == str(megabytes)


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """A gateway with 1 GB of memory, of which boxes may have 768 MB."""
    with (
        small_memory(towline_command(), 1024) as command,
        run_gateway(tmp_path_factory.mktemp("container"), CONFIG, command=command) as gateway,
    ):
        require_cgroups(gateway)
        yield gateway


def test_sessions_hold_more_files_than_the_host_has_memory(container):
    with bystanders(container, 6), ExitStack() as stack:
        writers = [stack.enter_context(container.connect()) for _ in range(6)]
        calls = [w.start("bash:run", command="head -c 300M /dev/zero > big") for w in writers]
        for writer, call in zip(writers, calls, strict=True):
            assert writer.finish(call)["exit_code"] == 0
        for writer in writers:
            assert writer.sh("stat -c %s big") == f"{300 * 2**20}\n"


def test_many_small_processes_give_way_before_a_bystanders_one_large_one(container):
    hog = """python3 -c 'import time; kept = b"x" * 30 * 2**20; time.sleep(100)'"""
    with bystanders(container, 1, megabytes=200), container.connect() as greedy:
        result = greedy.bash(f"for _ in {{1..20}}; do {hog} & sleep 0.1; done; {until_fewer(20)}")
        assert result["limit"] == "memory"
        assert greedy.sh("echo still here") == "still here\n"


def test_memory_that_no_kill_frees_costs_its_box_and_no_other(container):
    segments = """python3 -c 'import ctypes, time
libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p
for _ in range(30):
    at = libc.shmat(libc.shmget(0, 20 << 20, 0o1600), None, 0)
    ctypes.memset(at, 1, 20 << 20); libc.shmdt(ctypes.c_void_p(at)); time.sleep(0.02)'"""
    with bystanders(container, 1, megabytes=250) as (modest,), container.connect() as greedy:
        assert greedy.bash(segments)["limit"] == "memory"
        growing = "import time\nmore = [time.sleep(0.1) or b'x' * 2**23 for _ in range(12)]"
        assert modest.call("code:run", code=growing)["limit"] is None
        assert "memory ran short" in greedy.error("bash:run", command="true").message


def serve_on_disk(directory, megabytes):
    """A gateway whose storage folder is on a disk of this size, of which a tenth is the reserve."""
    mount = {"source": "disk/shared", "target": "/shared", "writable": True}
    box = {"mounts": [mount], "spares": 0}
    config = CONFIG | {"storage": {"path": "disk/storage"}, "box": box}
    command = small_disk(towline_command(), directory / "disk", megabytes)
    return run_gateway(directory, config, command=command)


@pytest.fixture
def small_host(tmp_path):
    with serve_on_disk(tmp_path, 800) as gateway:
        yield gateway


def fill_from_the_host(gateway, megabytes, name="ballast"):
    path = f"/proc/{gateway.process.pid}/root{gateway.directory}/disk/shared/{name}"
    subprocess.run(["fallocate", "-l", f"{megabytes}M", path], check=True)


def free_megabytes(client):
    return int(client.sh("df --output=avail -m / | tail -1"))


def fill(client, path, leaving):
    client.sh(f"head -c {free_megabytes(client) - leaving}M /dev/zero > {path}")


def slowly(megabytes, path):
    """A command that appends to a file, slowly enough for any machine's checks."""
    step = f"head -c 2M /dev/zero >> {path} || exit; sleep 0.05"
    return f"(for _ in {{1..{megabytes // 2}}}; do {step}; done)"


def test_the_largest_user_of_a_short_disk_is_stopped(small_host):
    with bystanders(small_host, 2) as (writer, _), small_host.connect() as greedy:
        fill(greedy, "big", leaving=90)
        assert greedy.bash(slowly(200, "more"))["limit"] == "disk"
        failure = greedy.error("file:write", path="more", content="x" * 2**20)
        assert (failure.code, "storage.reserve_mb" in failure.message) == (-32004, True)
        writer.sh("head -c 2M /dev/zero > modest")
        assert free_megabytes(writer) >= 20
        greedy.sh("rm big && head -c 9M /dev/zero > a")


def test_a_fast_filler_is_held_back_while_a_neighbours_many_files_are_counted(tmp_path):
    with (
        serve_on_disk(tmp_path, 4000) as gateway,
        bystanders(gateway, 1) as (writer,),
        gateway.connect() as greedy,
    ):
        fill_from_the_host(gateway, free_megabytes(writer) - 800)
        writer.sh("mkdir many; (cd many; seq 30000 | xargs touch)")
        log = "until [ -e /shared/done ]; do echo line >> log || break; sleep 0.01; done; ls log"
        logging = writer.start("bash:run", command=log)
        assert greedy.bash("head -c 1G /dev/zero > big")["limit"] == "disk"
        assert free_megabytes(greedy) > 0
        greedy.sh("touch /shared/done")
        assert writer.finish(logging)["stderr"] == ""


def test_the_largest_user_loses_its_box_before_a_bystanders_write_fails(small_host):
    with bystanders(small_host, 1) as (writer,), small_host.connect() as greedy:
        fill(greedy, "big", leaving=90)
        writer.sh(slowly(70, "log"))
        wait_for(lambda: free_megabytes(writer) > 600)
        assert "storage.reserve_mb" in greedy.error("bash:run", command="true").message
        writer.sh("head -c 100M /dev/zero >> log")


def test_no_box_is_ended_for_what_another_writes_to_a_mount(small_host):
    with bystanders(small_host, 1) as (largest,), small_host.connect() as greedy:
        largest.sh("head -c 20M /dev/zero > work")
        fill(greedy, "/shared/big", leaving=90)
        assert greedy.bash(slowly(200, "/shared/more"))["limit"] == "disk"
        assert free_megabytes(largest) >= 20


def test_no_box_is_ended_for_what_the_host_writes(small_host):
    with bystanders(small_host, 1) as (largest,):
        largest.sh("head -c 20M /dev/zero > work")
        fill_from_the_host(small_host, free_megabytes(largest) - 10)
        wait_for(lambda: largest.bash("false")["limit"] == "disk")
        with small_host.connect() as newcomer:
            failure = newcomer.error("bash:run", command="true")
        assert (failure.code, "storage.reserve_mb" in failure.message) == (-32004, True)


@contextmanager
def in_a_shortage(gateway):
    """Yield a small box with many files, on a host that has used a little of its reserve."""
    with bystanders(gateway, 2) as (small, largest):
        largest.sh("head -c 200M /dev/zero > work")
        small.sh("mkdir many; (cd many; seq 15000 | xargs touch)")
        fill_from_the_host(gateway, free_megabytes(small) - 72)
        wait_for(lambda: largest.bash("false")["limit"] == "disk")
        yield small


def test_a_terminal_does_not_see_its_job_paused(small_host):
    rewriter = """import os, time
file = os.open("scratch", os.O_CREAT | os.O_WRONLY)
for _ in range(20):
    os.ftruncate(file, 0); os.pwrite(file, bytes(5 << 20), 0); os.fsync(file); time.sleep(0.03)
"""
    with in_a_shortage(small_host) as client:
        client.call("file:write", path="rewriter.py", content=rewriter)
        job = client.call("bash:start", pty=True)["job"]
        client.call("bash:input", job=job, data="python3 rewriter.py; echo status $?\r")
        shown = client.call("bash:read", job=job, pattern=r"status \d+\n", timeout=60)["stdout"]
        assert "status 0\n" in shown and "Stopped" not in shown


@pytest.mark.slow
def test_a_box_with_temporary_files_is_not_killed_for_what_the_host_writes(small_host):
    churn = "head -c 3M /dev/zero > tmp; rm tmp; sleep 0.02"
    with in_a_shortage(small_host) as client:
        client.sh(f"for _ in {{1..30}}; do {churn}; done")
        call = client.start("bash:run", command=f"for _ in {{1..60}}; do {churn}; done")
        fill_from_the_host(small_host, 25, name="more")
        result = client.finish(call)
        assert (result["exit_code"], result["stderr"]) == (0, "")


def test_a_shortage_that_passes_while_it_is_being_acted_on_leaves_nothing_behind(
    tmp_path, monkeypatch
):
    megabyte, free = 2**20, 0
    monkeypatch.setattr(usage, "sample", lambda _: usage.Sample(2**40, 0, 0, free))

    async def scenario():
        rules = DiskRules(size=2**30, reserve=megabyte, largest_file=None)
        guard = DiskGuard(tmp_path, rules, du_prefix=(), has_quotas=False)
        with guard.watching(tmp_path, ResourceGroup({}, Limits())) as disk:
            enforce, released = disk.enforce, anyio.Event()

            async def enforce_while_room_is_made():
                nonlocal free
                free = 100 * megabyte
                await guard.sample()  # as any box's failing call does
                await enforce()
                if not disk.full:
                    released.set()

            disk.used, disk.enforce = 100 * megabyte, enforce_while_room_is_made
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(guard.run)
                with anyio.move_on_after(10):
                    await released.wait()
                tasks.cancel_scope.cancel()
            return released.is_set(), disk.used_at_shortage

    assert anyio.run(scenario) == (True, None)


def test_the_deletion_of_one_box_does_not_hide_what_another_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "sample", lambda _: usage.Sample(2**40, 0, 0, 2**40))

    async def scenario():
        rules = DiskRules(size=2**25, reserve=0, largest_file=None)
        guard = DiskGuard(tmp_path, rules, du_prefix=(), has_quotas=False)
        with guard.watching(tmp_path, ResourceGroup({}, Limits())) as disk:
            with guard.watching(tmp_path / "deleted", ResourceGroup({}, Limits())) as ended:
                ended.used = rules.size
            (tmp_path / "big").write_bytes(bytes(rules.size))
            await disk.refresh()
            return disk.full

    assert anyio.run(scenario)
