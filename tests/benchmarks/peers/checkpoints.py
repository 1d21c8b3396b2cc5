"""Saving a state and starting from it: Towline's checkpoints, and Docker's and podman's commits.

`python -m tests.benchmarks.peers.checkpoints [RUNS [FILES [FORKS]]]` measures these rows alone.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil

from tests.benchmarks.measure import Session, memory_mb, report
from tests.benchmarks.peers import work
from tests.benchmarks.peers.containers import Stopwatch, print_medians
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


def measure(directory, runs=RUNS, files=FILES, forks=FORKS):
    """Return each contestant's milliseconds.

    A contestant is two contexts. `first_result` is entered once a sandbox from a saved state has
    run READ. `sandbox` starts from a saved state, or from the image if that is None. It gives a
    function that runs a program there, and one that saves it.
    """
    stopwatch = Stopwatch()
    with (
        towline(directory, files, forks) as ours,
        dockerd.dockerd() as docker,
        dockerd.podman() as podman,
        ExitStack() as large,
    ):
        contestants = {"Towline": ours, "Docker": _engine(docker), "podman": _engine(podman)}
        for name, (first_result, sandbox) in list(contestants.items()) * runs:
            with sandbox(None) as (run, save):
                run("python3", "-c", PREPARE, str(files))
                with stopwatch.timing(name, work.FIRST_CHECKPOINT):
                    saved = save()
                stopwatch.time_entering(name, work.FORK, partial(first_result, saved))
                for _ in range(3):
                    with sandbox(saved) as (run_in_fork, save_fork):
                        run_in_fork("sh", "-c", "echo changed > /state/0/0")
                        with stopwatch.timing(name, work.NEXT_CHECKPOINT):
                            save_fork()
        large_forks = {}
        for name, (first_result, sandbox) in contestants.items():
            run, save = large.enter_context(sandbox(None))
            run("python3", "-c", PREPARE, str(10 * files))
            large_forks[name] = partial(first_result, save())
        os.sync()
        for name in list(contestants) * runs:
            stopwatch.time_entering(name, work.LARGE_FORK, large_forks[name])
    return stopwatch.medians()


@contextmanager
def towline(directory, files, forks):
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
        yield first_result, sandbox


def _disk_mb(directory):
    return int(rootfs.run("du", "-sB1", directory).split()[0]) / 1e6


def _engine(engine):
    client = engine.client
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
            client.wait(made)  # podman fails to remove one that is just exiting

    return first_result, sandbox


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_medians(measure(Path(folder, "checkpoints"), *map(int, sys.argv[1:])))
