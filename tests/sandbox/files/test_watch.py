"""`file:watch`, with inotify and by scanning."""

import os

import pytest

from tests.harness import run_gateway, towline_command
from tests.rigs import needs

both_ways = pytest.mark.parametrize("poll", [False, True], ids=["inotify", "scanning"])


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}}}


def start_watch(client, **params):
    watch = client.start("file:watch", **params)
    assert client.next_event(watch) == {
        "type": "ready",
        "data": {"polling": params.get("poll", False)},
    }
    return watch


def changes_until(client, watch, *paths):
    """Whether each path that changed is deleted, once these have all been reported."""
    seen = {}
    while not seen.keys() >= set(paths):
        event = client.next_event(watch)
        assert event["type"] == "changes"
        seen |= {change["path"]: change["deleted"] for change in event["data"]}
    return seen


@both_ways
def test_changes_are_followed_into_new_and_renamed_folders(client, poll):
    client.sh("mkdir -p node_modules/x; touch old")
    watch = start_watch(client, poll=poll)
    client.sh(r"touch node_modules/x/y; rm old; mkdir -p a/b; touch a/b/c $'\xff'")
    expected = {"old": True, "a": False, "a/b": False, "a/b/c": False, "\ufffd": False}
    assert changes_until(client, watch, *expected) == expected
    client.sh("mv a z")
    assert changes_until(client, watch, "a", "z/b/c").items() >= {"a": True, "z": False}.items()
    client.sh("echo more >> z/b/c; mv z/b /tmp; touch /tmp/b/outside last")
    assert "z/b/outside" not in changes_until(client, watch, "z/b", "last")


@both_ways
def test_one_file_is_followed_through_replacements(client, poll):
    client.call("file:write", path="notes", content="")
    watch = start_watch(client, path="notes", poll=poll)
    for content in ("one", "three"):
        client.call("file:write", path="other", content=content)
        client.call("file:write", path="notes", content=content)
        assert changes_until(client, watch, "notes") == {"notes": False}


@both_ways
@pytest.mark.parametrize("command", ["rm -r a", "mv a b"])
def test_the_watch_ends_with_its_directory(client, poll, command):
    client.sh("mkdir a")
    watch = start_watch(client, path="a", poll=poll)
    client.sh(command)
    assert "deleted or moved" in client.failure(watch).message


def test_an_overflow_is_said_and_the_watch_goes_on(client):
    watch = start_watch(client)
    client.sh("mkdir /tmp/many; (cd /tmp/many; seq 10100 | xargs touch); mv /tmp/many .")
    assert client.next_event(watch)["type"] == "overflow"
    client.sh("touch many/next")
    assert changes_until(client, watch, "many/next") == {"many/next": False}


def test_limits_and_mistakes(client):
    assert "No such file" in client.error("file:watch", path="nowhere").message
    client.sh("mkdir wide; (cd wide; seq 8200 | xargs mkdir)")
    assert "8192 directories" in client.error("file:watch").message
    watches = [start_watch(client, recursive=False) for _ in range(8)]
    assert client.error("file:watch", recursive=False).code == -32004
    client.call("call:cancel", id=watches[0])
    client.failure(watches[0])
    start_watch(client, recursive=False)


HOARD = """
import ctypes, resource
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
host, held = int(open("/proc/sys/fs/inotify/max_user_instances").read()), 0
while held < host // 2 and ctypes.CDLL(None).inotify_init() >= 0:
    held += 1
print(held, host // 4)
"""


@pytest.mark.skipif(os.statvfs("/proc/sys").f_flag & os.ST_RDONLY, reason="/proc/sys is read-only")
def test_a_box_s_programs_get_a_share_of_the_host_s_inotify(client):
    held, share = client.sh("python3 -", stdin=HOARD).split()
    assert held == share


def test_it_scans_once_the_host_has_no_more_inotify(tmp_path, config):
    needs.program("unshare", "util-linux")
    # A user namespace has limits of its own, so nobody else runs short.
    limit = 'echo 2 > /proc/sys/user/max_inotify_watches && exec "$@"'
    command = ["unshare", "--map-root-user", "sh", "-c", limit, "sh", *towline_command()]
    config = config | {"box": {"provider": "none"}}
    with run_gateway(tmp_path, config, command=command) as gateway, gateway.connect() as client:
        watch = start_watch(client)
        client.sh("mkdir -p a/b/c")
        assert client.next_event(watch) == {"type": "overflow", "data": {"polling": True}}
        client.sh("touch a/b/c/d")
        assert changes_until(client, watch, "a/b/c/d") == {"a/b/c/d": False}
        assert client.next_event(client.start("file:watch"))["data"] == {"polling": True}
