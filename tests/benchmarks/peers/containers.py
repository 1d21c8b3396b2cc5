"""Towline, Docker and podman on one image. The engines are driven through their sockets.

`python -m tests.benchmarks.peers.containers [RUNS]` measures these rows alone.
"""

import shutil
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.benchmarks.measure import Session, memory_mb, p50, report
from tests.benchmarks.peers import work
from tests.rigs import dockerd, images, rootfs
from tests.sandbox.images.hosts import Host

RUNS = 9
IDLE_SESSIONS = 50
INSTALL = ["pip", "install", "--break-system-packages", "--no-index", "-f", "/wheels", "pytest"]


def task_tarball():
    """Debian, with a real project in /project and the wheels that its tests need in /wheels."""
    parts = images.debian_for_tasks(), images.python_packages()

    def build(path):
        shutil.copy(parts[0], path)
        with tarfile.open(path, "a") as whole, tarfile.open(parts[1]) as packages:
            for member in packages:
                whole.addfile(member, packages.extractfile(member))

    return rootfs.cached("task.tar", [part.name for part in parts], build)


def measure(first_result, sandbox, runs):
    """Time one contestant.

    Args:
        first_result: A context that is entered once a new sandbox has printed `hi`.
        sandbox: A context of a new sandbox, which gives a function that runs a program there.
    """
    taken = {work.FROM_IMAGE: [], work.PIP_INSTALL: [], work.TEST_RUN: []}
    for _ in range(3 * runs):
        began = time.perf_counter()
        with first_result():
            taken[work.FROM_IMAGE].append(time.perf_counter() - began)
        time.sleep(0.1)  # one's teardown is no part of the next's start
    for _ in range(runs):
        with sandbox() as run:
            for name, argv in (work.PIP_INSTALL, INSTALL), (work.TEST_RUN, images.RUN_TESTS):
                began = time.perf_counter()
                assert run(argv) == 0, argv
                taken[name].append(time.perf_counter() - began)
    return {name: p50(seconds) * 1000 for name, seconds in taken.items()}


def towline(directory, runs=RUNS):
    """No box is ever kept ready for an image that a session names."""
    directory.mkdir()
    host = Host(directory)
    host.image("import", task_tarball(), "task")
    with host.serving() as gateway:

        @contextmanager
        def first_result():
            with Session(gateway, "image=task&cwd=/project") as session:
                assert session.call("bash:run", command="echo hi")["stdout"] == "hi\n"
                yield session

        @contextmanager
        def sandbox():
            with first_result() as session:
                yield lambda argv: session.call("bash:exec", argv=argv)["exit_code"]

        figures = measure(first_result, sandbox, runs)
        with ExitStack() as sessions:
            time.sleep(work.PAUSE)
            before = memory_mb(gateway)
            for _ in range(IDLE_SESSIONS):
                sessions.enter_context(first_result())
            each = (memory_mb(gateway) - before) / IDLE_SESSIONS
        report("memory of an idle session from an image", each, "MB", at_most=6)
    return figures


def docker(directory, runs=RUNS):
    with dockerd.dockerd() as engine:
        return _engine(engine.client, runs)


def podman(directory, runs=RUNS):
    with dockerd.podman() as engine:
        return _engine(engine.client, runs)


def _engine(client, runs):
    client.import_image_from_file(str(task_tarball()), "task", "latest")
    no_network = client.create_host_config(network_mode="none")

    @contextmanager
    def container(*argv):
        made = client.create_container("task", argv, host_config=no_network, working_dir="/project")
        try:
            yield made
        finally:
            client.remove_container(made, force=True)

    @contextmanager
    def first_result():
        with container("bash", "-c", "echo hi") as made:
            output = client.attach(made, stream=True)
            client.start(made)
            assert next(output) == b"hi\n"
            yield
            output.close()

    @contextmanager
    def sandbox():
        def run(argv):
            client.exec_start(started := client.exec_create(made, argv))
            return client.exec_inspect(started)["ExitCode"]

        with container("sleep", "600") as made:
            client.start(made)
            yield run

    return measure(first_result, sandbox, runs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for driver in towline, docker, podman:
            print(driver.__name__)
            for row, ms in driver(Path(folder, driver.__name__), *map(int, sys.argv[1:])).items():
                report(row, ms, "ms")
