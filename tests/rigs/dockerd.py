"""A private Docker engine. It has its own network and process tree, so it leaves nothing behind."""

import shutil
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import docker

from tests.rigs import needs
from tests.rigs.daemon import daemon
from tests.rigs.rootfs import cached, run, tarball

IMAGE = "towline-test:latest"
# Gives the engine a loopback for `registry`, and hides the host's own containerd from it.
PREPARE = 'ip link set lo up && mount -t tmpfs run /run && exec "$@"'
# Podman asks for a million files and processes, which is above some machines' hard limits.
RUNC = """#!/bin/sh
for word; do
    [ "$last" = --bundle ] &&
        sed -Ei 's/"(hard|soft)":(1048576|4194304)\\b/"\\1":1024/g' "$word/config.json"
    last=$word
done
exec runc "$@"
"""


@dataclass
class Engine:
    url: str
    client: docker.APIClient
    directory: Path
    pid: int


def newer_docker():
    """A folder with Debian 13's dockerd, docker and docker-compose, which run on Debian 12 too."""
    packages = "--include=docker.io,docker-cli,docker-compose"
    recipe = ["--variant=extract", packages, "--format=directory", "trixie"]

    def build(path):
        needs.root("unpack Debian's packages")
        with tempfile.TemporaryDirectory() as folder:
            run(needs.program("mmdebstrap", "mmdebstrap"), *recipe, f"{folder}/root")
            path.mkdir()
            for name in "sbin/dockerd", "bin/docker", "bin/docker-compose":
                shutil.copy(f"{folder}/root/usr/{name}", path)

    return cached("docker", recipe, build)


@contextmanager
def dockerd(before="true", program=None):
    """Run an engine that holds IMAGE. The script `before` may change its mounts, or $DATA's."""
    program = program or needs.program("dockerd", "docker.io")
    needs.program("ip", "iproute2")
    needs.root("start a Docker engine")
    rootfs = tarball()
    directory = Path(tempfile.mkdtemp(prefix="dockerd-"))  # short: socket paths are limited
    url = f"unix://{directory}/socket"
    (directory / "data").mkdir()
    (directory / "daemon.json").write_text("{}")
    command = [
        *("unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
        *("env", f"DATA={directory}/data", "sh", "-c", f"{before} && {PREPARE}", "sh"),
        *(program, f"--host={url}"),
        f"--config-file={directory}/daemon.json",
        f"--data-root={directory}/data",
        *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
    ]
    try:
        with (
            daemon(command, directory / "log", ready="API listen on") as process,
            closing(docker.APIClient(url, timeout=300)) as client,
        ):
            client.import_image_from_file(str(rootfs), *IMAGE.split(":"))
            yield Engine(url, client, directory, process.pid)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def podman():
    """Run Podman's Docker-compatible service, holding IMAGE."""
    program = needs.program("podman", "podman")
    needs.root("start Podman's service")
    rootfs = tarball()
    directory = Path(tempfile.mkdtemp(prefix="podman-"))
    url = f"unix://{directory}/socket"
    (directory / "runc").write_text(RUNC)
    (directory / "runc").chmod(0o755)
    prepare = f"mount -t tmpfs shm /dev/shm && mount -t tmpfs lib /var/lib && {PREPARE}"
    command = [
        *("env", f"--chdir={directory}"),  # conmon leaves a file where it runs, at an OOM kill
        *("unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
        *("sh", "-c", prepare, "sh"),
        *(
            program,
            f"--root={directory}/data",
            "--storage-driver=overlay",
            f"--runtime={directory}/runc",
        ),
        *("--cgroup-manager=cgroupfs", "--events-backend=none", "--log-level=info"),
        *("system", "service", "--time=0", url),
    ]
    try:
        with (
            daemon(command, directory / "log", ready="API service listening") as process,
            closing(docker.APIClient(url, timeout=300)) as client,
        ):
            client.import_image_from_file(str(rootfs), *IMAGE.split(":"))
            yield Engine(url, client, directory, process.pid)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def registry(engine):
    """Run an image registry in the engine's network, and give its address there."""
    program = needs.program("docker-registry", "docker-registry")
    address = "127.0.0.1:5000"
    config = engine.directory / "registry.yml"
    config.write_text(
        "version: 0.1\n"
        f"storage: {{filesystem: {{rootdirectory: {engine.directory}/registry}}}}\n"
        f"http: {{addr: '{address}'}}\n"
    )
    command = ["nsenter", f"--target={engine.pid}", "--net", program, "serve", config]
    with daemon(command, engine.directory / "registry.log", ready="listening on"):
        yield address
