"""What the tests of stored files share."""

import inspect
import json
import tempfile
from contextlib import contextmanager

from tests.harness import run_gateway
from tests.sandbox.checkpoints import trees
from tests.sandbox.limits.hosts import as_ordinary_user, stop_wrapped

BASH = {"resources": {"bash": {}}}


def python(client, code):
    result = client.call("bash:exec", argv=["python3", "-I", "-S", "-c", code])
    assert result["exit_code"] == 0, result["stderr"]
    return result["stdout"]


def described(client, first=""):
    """Run a line of Python that may use `trees`' functions, and then describe the workspace."""
    code = f"{inspect.getsource(trees)}\n{first}\nimport json\nprint(json.dumps(describe('.')))"
    return json.loads(python(client, code))


def checkpoint(client, **params):
    return client.call("session:checkpoint", **params)["checkpoint"]


def fork(gateway, reference, **options):
    return gateway.connect(f"checkpoint={reference}", **options)


def stored_items(directory):
    """The items in the store of the gateway that runs in a directory."""
    return list(directory.glob("data/towline/checkpoints/*/items/*"))


@contextmanager
def ordinary_gateway():
    """A gateway that isn't root, and has no subordinate ids."""
    with (
        tempfile.TemporaryDirectory(prefix="towline-test-") as directory,
        run_gateway(directory, BASH, command=as_ordinary_user(directory)) as gateway,
    ):
        try:
            yield gateway
        finally:
            stop_wrapped(gateway)
