"""Towline, Docker and podman on one image. The engines are driven through their sockets.

`python -m tests.benchmarks.peers.containers [RUNS]` measures these rows alone.
"""

import shutil
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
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


class Stopwatch:
    """The times of several contestants. They should take turns, as the machine's speed drifts."""

    def __init__(self):
        self._taken = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def timing(self, name, row):
        time.sleep(0.1)  # an earlier teardown is no part of it
        began = time.perf_counter()
        yield
        self._taken[name][row].append((time.perf_counter() - began) * 1000)

    def time_entering(self, name, row, context):
        for _ in range(3):
            with ExitStack() as later, self.timing(name, row):
                later.enter_context(context())

    def medians(self):
        """In milliseconds, by contestant and row."""
        taken = self._taken
        return {name: {row: p50(taken[name][row]) for row in taken[name]} for name in taken}


def print_medians(medians):
    for name, rows in medians.items():
        print(name)
        for row, ms in rows.items():
            report(row, ms, "ms")


def measure(directory, runs=RUNS):
    """Return each contestant's milliseconds.

    A contestant is two contexts. `first_result` is entered once a new sandbox has printed `hi`.
    `sandbox` gives a function that runs a program in a new one.
    """
    stopwatch = Stopwatch()
    with towline(directory) as ours, dockerd.dockerd() as docker, dockerd.podman() as podman:
        contestants = {"Towline": ours, "Docker": _engine(docker), "podman": _engine(podman)}
        for name, (first_result, sandbox) in list(contestants.items()) * runs:
            stopwatch.time_entering(name, work.FROM_IMAGE, first_result)
            with sandbox() as run:
                for row, argv in (work.PIP_INSTALL, INSTALL), (work.TEST_RUN, images.RUN_TESTS):
                    with stopwatch.timing(name, row):
                        assert run(argv) == 0, argv
    return stopwatch.medians()


@contextmanager
def towline(directory):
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

        yield first_result, sandbox
        with ExitStack() as sessions:
            time.sleep(work.PAUSE)
            before = memory_mb(gateway)
            for _ in range(IDLE_SESSIONS):
                sessions.enter_context(first_result())
            each = (memory_mb(gateway) - before) / IDLE_SESSIONS
        report("memory of an idle session from an image", each, "MB", at_most=6)


def _engine(engine):
    client = engine.client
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
            client.wait(made)  # podman fails to remove one that is just exiting

    @contextmanager
    def sandbox():
        def run(argv):
            client.exec_start(started := client.exec_create(made, argv))
            return client.exec_inspect(started)["ExitCode"]

        with container("sleep", "600") as made:
            client.start(made)
            yield run

    return first_result, sandbox


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_medians(measure(Path(folder, "images"), *map(int, sys.argv[1:])))
