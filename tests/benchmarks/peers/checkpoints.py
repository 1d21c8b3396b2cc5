"""Saving a state and starting from it: Towline's checkpoints, and Docker's and podman's commits.

`python -m tests.benchmarks.peers.checkpoints [RUNS [FILES [FORKS]]]` measures these rows alone.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.benchmarks.measure import Session, memory_mb, p50, report
from tests.benchmarks.peers import work
from tests.rigs import dockerd, rootfs
from tests.sandbox.images.hosts import Host

RUNS, FILES, FORKS = 5, 10_000, 500
#: Makes files of 10 kB, a hundred to a directory.
PREPARE = """
import os, sys
for number in range(int(sys.argv[1])):
    os.makedirs(f"/state/{number // 100}", exist_ok=True)
    with open(f"/state/{number // 100}/{number}", "wb") as file:
        file.write(os.urandom(10_000))
"""
READ = "head -c 2 /state/0/0 | wc -c"


def measure(sandbox, first_result, runs, files):
    """Time one contestant.

    Args:
        sandbox: A context of a sandbox from a saved state, or from the image if that is None. It
            gives a function that runs a program there, and one that saves it.
        first_result: A context that is entered once a sandbox from a saved state has run READ.
    """
    taken = {row: [] for row in work.CHECKPOINT_TARGETS}

    @contextmanager
    def timed(row):
        time.sleep(0.1)  # an earlier teardown is no part of it
        began = time.perf_counter()
        yield
        taken[row].append((time.perf_counter() - began) * 1000)

    def time_forks(row, saved):
        for _ in range(3):
            with ExitStack() as later, timed(row):
                later.enter_context(first_result(saved))

    for _ in range(runs):
        with sandbox(None) as (run, save):
            run("python3", "-c", PREPARE, str(files))
            with timed(work.FIRST_CHECKPOINT):
                saved = save()
            time_forks(work.FORK, saved)
            for _ in range(3):
                with sandbox(saved) as (run_in_fork, save_fork):
                    run_in_fork("sh", "-c", "echo changed > /state/0/0")
                    with timed(work.NEXT_CHECKPOINT):
                        save_fork()
    with sandbox(None) as (run, save):
        run("python3", "-c", PREPARE, str(10 * files))
        saved = save()
        os.sync()
        for _ in range(runs):
            time_forks(work.LARGE_FORK, saved)
    return {row: p50(times) for row, times in taken.items()}


def towline(directory, runs=RUNS, files=FILES, forks=FORKS):
    directory.mkdir()
    host = Host(directory)
    host.image("import", rootfs.tarball(), "debian")
    with host.serving() as gateway:

        @contextmanager
        def sandbox(saved):
            with Session(gateway, f"checkpoint={saved}" if saved else "image=debian") as session:

                def run(*argv):
                    assert session.call("bash:exec", argv=argv, timeout=600)["exit_code"] == 0

                session.call("bash:run", command="true")  # so that there is a shell to save too
                yield run, lambda: session.call("session:checkpoint")["checkpoint"]

        @contextmanager
        def first_result(saved):
            with Session(gateway, f"checkpoint={saved}") as session:
                assert session.call("bash:run", command=READ)["stdout"] == "2\n"
                yield

        with sandbox(None) as (run, save), ExitStack() as live:
            run("python3", "-c", PREPARE, str(files))
            saved = save()
            os.sync()
            before = memory_mb(gateway), psutil.virtual_memory(), _disk_mb(host.storage)
            for _ in range(forks):
                live.enter_context(first_result(saved))
            memory = memory_mb(gateway) - before[0]
            with_kernel = (before[1].available - psutil.virtual_memory().available) / 1e6
            disk = _disk_mb(host.storage) - before[2]
        report(f"memory of {forks} live forks", memory, "MB", at_most=6 * forks)
        report("… as the host's available memory fell", with_kernel, "MB", at_most=6 * forks)
        report(f"disk of {forks} live forks", disk, "MB", at_most=forks / 5)
        time.sleep(forks / 100)
        return measure(sandbox, first_result, runs, files)


def _disk_mb(directory):
    return int(rootfs.run("du", "-sB1", directory).split()[0]) / 1e6


def docker(directory, runs=RUNS, files=FILES):
    with dockerd.dockerd() as engine:
        return _engine(engine.client, runs, files)


def podman(directory, runs=RUNS, files=FILES):
    with dockerd.podman() as engine:
        return _engine(engine.client, runs, files)


def _engine(client, runs, files):
    client.timeout = 600
    no_network = client.create_host_config(network_mode="none")

    @contextmanager
    def container(saved, *argv):
        made = client.create_container(saved or dockerd.IMAGE, argv, host_config=no_network)
        try:
            yield made
        finally:
            client.remove_container(made, force=True)

    @contextmanager
    def sandbox(saved):
        def run(*argv):
            client.exec_start(started := client.exec_create(made, argv))
            assert client.exec_inspect(started)["ExitCode"] == 0

        with container(saved, "sleep", "3600") as made:
            client.start(made)
            yield run, lambda: client.commit(made)["Id"]

    @contextmanager
    def first_result(saved):
        with container(saved, "bash", "-c", READ) as made:
            output = client.attach(made, stream=True)
            client.start(made)
            assert next(output) == b"2\n"
            yield
            output.close()

    return measure(sandbox, first_result, runs, files)


CONTESTANTS = {"Towline": towline, "Docker": docker, "podman": podman}

if __name__ == "__main__":
    counts = list(map(int, sys.argv[1:]))
    with tempfile.TemporaryDirectory() as folder:
        for driver, own in (towline, counts), (docker, counts[:2]), (podman, counts[:2]):
            print(driver.__name__)
            for row, ms in driver(Path(folder, driver.__name__), *own).items():
                report(row, ms, "ms")
