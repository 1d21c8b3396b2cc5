"""A storage folder, and the gateway and `towline image` that use it as one kind of user."""

import json
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.harness import run_gateway, towline_command, towline_environment
from tests.sandbox.limits.hosts import as_ordinary_user, stop_wrapped

ROOT, ORDINARY, ALONE = "root", "a user with subordinate ids", "a user without them"


class Host:
    """`box` is that section of the configuration, and `settings` are bubblewrap's."""

    def __init__(self, directory, user=ROOT, box=None, **settings):
        self.directory, self.user = directory, user
        self.storage = directory / "data/towline"
        self.command = towline_command()
        if user != ROOT:
            self.command = as_ordinary_user(directory, subordinate_ids=user == ORDINARY)
        self.config = {
            "box": {"provider": "bubblewrap", "providers": {"bubblewrap": settings}} | (box or {}),
            "resources": {"bash": {}, "file": {}, "code": {}},
        }

    def start(self, *arguments):
        (self.directory / "config.json").write_text(json.dumps(self.config))
        return subprocess.Popen(
            [*self.command, *map(str, arguments)],
            cwd=self.directory,
            env=towline_environment(self.directory),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, code=0):
        """Return all that a `towline` command prints."""
        with self.start(*arguments) as process:
            output = process.communicate()[0]
        assert (process.returncode, "Traceback" in output) == (code, False), output
        return output

    def image(self, *arguments, code=0):
        return self.run("image", *arguments, code=code)

    def add(self, name, tar):
        """Import the bytes of a root filesystem, which must succeed."""
        (self.directory / "root.tar").write_bytes(tar)
        self.image("import", "root.tar", name)

    def stored(self, part):
        """What the store has in one of its folders."""
        return sorted(path.name for path in self.storage.glob(f"images/{part}/*"))

    @contextmanager
    def serving(self):
        with run_gateway(self.directory, self.config, command=self.command) as gateway:
            try:
                yield gateway
            finally:
                if self.user == ALONE:
                    stop_wrapped(gateway)


@contextmanager
def open_host(user, box=None, **settings):
    """A host in a directory that an ordinary user can reach."""
    directory = Path(tempfile.mkdtemp(prefix="towline-test-"))
    try:
        yield Host(directory, user, box, **settings)
    finally:
        shutil.rmtree(directory)
