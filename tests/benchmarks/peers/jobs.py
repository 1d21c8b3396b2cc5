"""Two whole jobs on one prepared repository: many rollouts, and a tree search.

`python -m tests.benchmarks.peers.jobs [ROLLOUTS [STEPS [CONTESTANT...]]]` measures them alone.

Docker and podman are driven through their sockets, with no network, and each step is one `exec`.
They do a quarter of each job, which would otherwise take them minutes, and rates are compared.
One more row drives them as an agent's own runtime would, through a shell that stays attached.
"""

import random
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import docker
from docker.utils.socket import frames_iter

from tests.benchmarks.measure import Session, report
from tests.benchmarks.peers import work
from tests.benchmarks.peers.containers import INSTALL, task_tarball
from tests.rigs import dockerd
from tests.sandbox.images.hosts import Host

ROLLOUTS, AT_ONCE, STEPS, GO_BACK_EVERY = 200, 16, 500, 5
PEERS_SHARE = 4
PREPARE = f"{shlex.join(INSTALL)} && python3 -m compileall -q . && cp -r toolz /original"


def rollout(box, number):
    """Eight reads, four edits and eight commands. No edit would apply after another rollout's."""
    assert "toolz" in box.run("ls")
    assert "Toolz" in box.read("README.rst")
    assert "toolz/utils.py" in box.run("grep -rl --include=*.py 'def raises' .")
    assert "__no__default__" in box.read("toolz/utils.py")
    assert "def countby" in box.read("toolz/recipes.py")
    assert "test_utils.py" in box.run("find . -name 'test_*.py'")
    assert "test_raises" in box.read("toolz/tests/test_utils.py")
    box.edit("toolz/utils.py", "__no__default__", f"attempt {number}")
    assert f"attempt {number}'" in box.read("toolz/utils.py")
    assert "import" in box.run("head -n 5 toolz/recipes.py")
    box.edit("toolz/recipes.py", "import itertools", f"import itertools as it{number}")
    box.edit("toolz/recipes.py", "1, itertools.groupby", f"1, it{number}.groupby")
    assert f"it{number}.groupby" in box.read("toolz/recipes.py")
    assert box.run("grep -c ^def toolz/recipes.py") == "2\n"
    assert "def merge" in box.read("toolz/dicttoolz.py")
    box.edit("README.rst", "A set of utility", f"{number} sets of utility")
    assert f"{number} sets of utility" in box.read("README.rst")
    assert box.run("cat toolz/*.py | grep -c 'attempt [0-9]'") == "1\n"
    assert box.run("python3 toolz/utils.py && echo valid") == "valid\n"
    assert box.run("diff -rq /original toolz | wc -l") == "2\n"


def rollouts_a_minute(fork, count):
    """The clock stops at the last result. `fork()` is a context of a new, prepared sandbox."""

    def one(number):
        with fork() as box:
            rollout(box, number)
            return time.perf_counter()

    one(0)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        began = time.perf_counter()
        return count * 60 / (max(pool.map(one, range(count))) - began)


def steps_a_minute(fork, count):
    """Each step adds a file and saves. Going back is to any earlier state, chosen at random.

    So a state rests on few others, far from the engines' limit of about 125 layers.
    """
    choose, states, trail = random.Random(0).choice, [], []
    with fork() as box:
        box.run("mkdir steps")
        began = time.perf_counter()
        for step in range(1, count + 1):
            trail = [*trail, f"{step:06}"]
            assert box.run(f"echo {step} > steps/{trail[-1]} && ls steps").split() == trail
            states.append((box.save(), trail))
            if step % GO_BACK_EVERY == 0:
                saved, trail = choose(states)
                box.go_back(saved)
        assert box.run("ls steps").split() == trail
        return count * 60 / (time.perf_counter() - began)


class TowlineBox(Session):
    def run(self, command):
        return self.call("bash:run", command=command).get("stdout", "")

    def read(self, path):
        return self.call("file:read", path=path)["content"]

    def edit(self, path, old, new):
        self.call("file:edit", path=path, old=old, new=new)

    def save(self):
        return self.call("session:checkpoint")["checkpoint"]

    def go_back(self, saved):
        self.call("session:restore", checkpoint=saved)


class Container:
    """Every step is one `exec`. Both engines take longer to send a file as an archive."""

    def __init__(self, engine, image):
        self.client = docker.APIClient(engine.url, version=engine.client.api_version, timeout=300)
        self._remover = ThreadPoolExecutor(1)
        self._start(image)

    def _start(self, image):
        self.id = self.client.create_container(
            image,
            ["bash"],
            stdin_open=True,
            stop_signal="SIGKILL",
            working_dir="/project",
            host_config=self.client.create_host_config(
                network_mode="none", log_config={"type": "none"}
            ),
        )
        self.client.start(self.id)

    def close(self):
        self._remover.shutdown()
        self.client.remove_container(self.id, force=True)
        self.client.close()

    def run(self, command):
        started = self.client.exec_create(self.id, ["bash", "-c", command])
        return self.client.exec_start(started).decode()

    def read(self, path):
        return self.run(f"cat {path}")

    def edit(self, path, old, new):
        self.run(f"sed -i 's/{old}/{new}/' {path}")

    def save(self):
        return self.client.commit(self.id)["Id"]

    def go_back(self, saved):
        self._remover.submit(self.client.remove_container, self.id, force=True)
        self._start(saved)


class AttachedShell(Container):
    """Every step is a line for the container's own shell, so the engine only passes bytes on."""

    def _start(self, image):
        super()._start(image)
        self._stream = self.client.attach_socket(self.id, {"stdin": 1, "stdout": 1, "stream": 1})
        self._frames = frames_iter(self._stream, tty=False)

    def run(self, command):
        self._stream._sock.sendall(f"{command}; printf '\\0'\n".encode())
        output = b""
        while not output.endswith(b"\0"):
            output += next(self._frames)[1]
        return output[:-1].decode()


def towline(directory, rollouts=ROLLOUTS, steps=STEPS):
    directory.mkdir()
    host = Host(directory)
    host.image("import", task_tarball(), "task")
    with host.serving() as gateway, TowlineBox(gateway, "image=task&cwd=/project") as first:
        first.run(PREPARE)
        prepared = first.save()

        def fork():
            return TowlineBox(gateway, f"checkpoint={prepared}")

        rate = rollouts_a_minute(fork, rollouts)
        searched = steps_a_minute(fork, steps)
    return {work.ROLLOUTS: rate, work.ATTACHED_ROLLOUTS: rate, work.TREE_SEARCH: searched}


def _engine(rig):
    def driver(directory, rollouts=ROLLOUTS, steps=STEPS):
        with rig() as engine:
            engine.client.import_image_from_file(str(task_tarball()), "task", "latest")
            with closing(Container(engine, "task")) as first:
                first.run(PREPARE)
                prepared = first.save()

            def forks(kind):
                return lambda: closing(kind(engine, prepared))

            rollouts, steps = rollouts // PEERS_SHARE, steps // PEERS_SHARE
            return {
                work.ROLLOUTS: rollouts_a_minute(forks(Container), rollouts),
                work.ATTACHED_ROLLOUTS: rollouts_a_minute(forks(AttachedShell), rollouts),
                work.TREE_SEARCH: steps_a_minute(forks(Container), steps),
            }

    return driver


CONTESTANTS = {
    "Towline": towline,
    "Docker": _engine(dockerd.dockerd),
    "podman": _engine(dockerd.podman),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[3:] or CONTESTANTS:
            print(name)
            rates = CONTESTANTS[name](Path(folder, name), *map(int, sys.argv[1:3]))
            for row, rate in rates.items():
                report(row, rate, "a minute")
