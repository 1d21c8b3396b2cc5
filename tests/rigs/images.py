"""OCI images made by hand, and a real registry on loopback to pull them from."""

import gzip
import hashlib
import io
import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import bcrypt

from tests.rigs import needs, rootfs
from tests.rigs.daemon import daemon, free_port

USERNAME, PASSWORD = "puller", "password-of-the-registry"
#: The real project whose tests are run in images, and what runs them.
PROJECT, TEST_RUNNER = "toolz==1.0.0", "pytest==8.3.4"
RUN_TESTS = ["python3", "-m", "pytest", "-q", "toolz/tests"]
KINDS = {"directory": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE, "link": tarfile.LNKTYPE}
KINDS |= {"file": tarfile.REGTYPE, "device": tarfile.CHRTYPE, "fifo": tarfile.FIFOTYPE}


def entry(name, content=b"", kind="file", **attributes):
    """One member of a layer. `attributes` are those of a TarInfo."""
    member = tarfile.TarInfo(name)
    member.type, member.size = KINDS[kind], len(content)
    member.mode = 0o755 if kind == "directory" else 0o644
    for attribute, value in attributes.items():
        setattr(member, attribute, value)
    return member, content


def layer(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for member, content in entries:
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def busybox_layer():
    """A system with no bash, Python or C library, and with a user `app`."""
    program = Path(needs.program("busybox", "busybox-static"))
    applets = set(rootfs.run(program, "--list").split()) - {"busybox"}
    return layer(
        entry("bin/busybox", program.read_bytes(), mode=0o755),
        *(entry(f"bin/{name}", kind="symlink", linkname="busybox") for name in sorted(applets)),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\napp:x:1234:\n"),
        entry("root", kind="directory", mode=0o700),
        entry("home/app", kind="directory", uid=1234, gid=1234),
    )


def debian_for_tasks():
    """The path of a tar of Debian with what a task's set-up uses. It takes a minute to build."""
    return rootfs.tarball("apt", "adduser", "sudo", "python3-pip")


def python_packages():
    """The path of a tar of `project/`, which is PROJECT's source, and `wheels/` for TEST_RUNNER."""

    def build(path):
        with tempfile.TemporaryDirectory() as folder, tarfile.open(path, "w") as tar:
            download = [sys.executable, "-m", "pip", "download"]
            rootfs.run(*download, "-d", f"{folder}/wheels", TEST_RUNNER)
            rootfs.run(*download, "-d", folder, "--no-deps", "--no-binary=toolz", PROJECT)
            shutil.unpack_archive(next(Path(folder).glob("*.tar.gz")), f"{folder}/source")
            tar.add(f"{folder}/wheels", "wheels")
            tar.add(next(Path(folder, "source").iterdir()), "project")

    return rootfs.cached("python-packages.tar", (PROJECT, TEST_RUNNER), build)


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def write_layout(directory, layers, diff_ids=None, **defaults):
    """Write an OCI layout. `defaults` are Env, User and WorkingDir."""
    (directory / "blobs/sha256").mkdir(parents=True)

    def blob(kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (directory / "blobs" / digest(content).replace(":", "/")).write_bytes(content)
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": digest(content), "size": len(content)}

    root = {"type": "layers", "diff_ids": diff_ids or [digest(each) for each in layers]}
    config = {"architecture": "amd64", "os": "linux", "config": defaults, "rootfs": root}
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", config),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in layers],
    }
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest)]}
    (directory / "index.json").write_text(json.dumps(index))
    (directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return directory


@dataclass
class Registry:
    address: str
    directory: Path

    @property
    def settings(self):
        """What `box.providers.bubblewrap` needs to log in."""
        return {"registries": {self.address: {"username": USERNAME, "password": PASSWORD}}}

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def push(self, name, layers, *options, **details):
        """Add an image, and return its whole name. `options` are skopeo's."""
        with tempfile.TemporaryDirectory() as layout:
            write_layout(Path(layout), layers, **details)
            login = f"--dest-creds={USERNAME}:{PASSWORD}", "--dest-tls-verify=false"
            target = f"docker://{self.address}/{name}"
            rootfs.run("skopeo", "copy", *login, *options, f"oci:{layout}", target)
        return f"{self.address}/{name}"


@contextmanager
def registry(directory):
    """Run a registry that wants a login."""
    needs.program("skopeo", "skopeo")
    program = needs.program("docker-registry", "docker-registry")
    address = f"127.0.0.1:{free_port()}"
    hashed = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()
    (directory / "users").write_text(f"{USERNAME}:{hashed}\n")
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(directory / "data")}},
        "auth": {"htpasswd": {"realm": "tests", "path": str(directory / "users")}},
        "http": {"addr": address},
    }
    (directory / "config.yml").write_text(json.dumps(config))
    with daemon([program, "serve", directory / "config.yml"], directory / "log", "listening on"):
        yield Registry(address, directory)
