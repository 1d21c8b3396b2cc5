"""The store: quotas, a full disk, replicas, collection, and what earlier releases wrote."""

import glob
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus

from sandbox.boxes.checkpoints.box_files import MAX_LAYERS, best_to_merge
from tests.harness import run_gateway, towline_command, towline_environment, wait_for
from tests.rigs import needs
from tests.sandbox.checkpoints.helpers import BASH, checkpoint, fork, stored_items
from tests.sandbox.limits.hosts import small_disk

FILL = "head -c {}M /dev/urandom > {}"


@pytest.fixture(scope="module")
def config():
    box = {"limits": {"disk_mb": 16}}
    return BASH | {"box": box, "storage": {"max_owner_mb": 8, "max_token_mb": 12}}


@pytest.fixture
def owned(gateway, client):
    """A function that connects as a named owner. What the owners store is deleted afterwards."""
    owners = set()

    def connect(owner, query=""):
        owners.add(owner)
        return gateway.connect(query, token=client.call("ticket:create", owner=owner)["ticket"])

    yield connect
    for owner in list(owners):
        with connect(owner) as session:
            wait_for(lambda: not any(w["session"] for w in workspaces(session)))
            for each in workspaces(session):
                session.call("workspace:delete", name=each["name"])
            for each in session.call("checkpoint:list")["checkpoints"]:
                if each["name"]:
                    session.call("checkpoint:delete", checkpoint=each["name"])
    wait_for(lambda: not stored_items(gateway.directory))


def workspaces(client):
    return client.call("workspace:list")["workspaces"]


def assert_stops_growing(client):
    """A full box may try again with each call, so only one that goes on writing is stopped."""
    result = client.bash("while head -c 70k /dev/zero >> more; do sleep 0.1; done; false")
    assert result["limit"] == "disk" and int(client.sh("stat -c %s more")) < 4 * 2**20


def test_an_owner_and_a_token_each_have_a_quota(owned):
    with owned("first") as first, owned("second") as second:
        first.sh(FILL.format(6, "a"))
        checkpoint(first, name="kept")
        first.sh(FILL.format(3, "b"))
        error = first.error("session:checkpoint")
        assert error.code == -32004 and "8 MB (storage.max_owner_mb)" in error.message

        second.sh(FILL.format(7, "a"))
        wait_for(lambda: "storage.max_token_mb" in second.error("session:checkpoint").message)

        first.call("checkpoint:delete", checkpoint="kept")
        assert checkpoint(second)  # at once, though the session that made `kept` lives
        first.sh("rm a")
        first.call("session:restore", checkpoint=checkpoint(first))
        assert first.sh("stat -c '%n %s' *") == f"b {3 * 2**20}\n"


def test_a_workspace_counts_and_keeps_to_the_quota(owned):
    with owned("keeper", "workspace=first") as session:
        session.sh(FILL.format(6, "a"))
    with owned("keeper") as session:
        wait_for(lambda: not workspaces(session)[0]["session"])
        assert workspaces(session)[0]["size"] > 6 * 2**20
        session.sh(FILL.format(3, "a"))
        assert "storage.max_owner_mb" in session.error("session:checkpoint").message
    with owned("keeper", "workspace=second") as session:
        assert session.bash(FILL.format(6, "a"))["limit"] == "disk"
    with owned("keeper", "workspace=first&if_held=take_over") as session:  # over the quota by now
        session.sh("rm a")


def test_disk_mb_counts_what_a_workspace_held_before(owned):
    options = {"workspace": "small", "limits": {"disk_mb": 5}}

    def add(session, name):
        wait_for(lambda: not any(each["session"] for each in workspaces(session)))
        session.call("session:open", resource="box", options=options)
        session.bash(FILL.format(2, name))

    for name in "a", "b":
        with owned("grower") as session:
            add(session, name)
    with owned("grower") as last:
        add(last, "c")
        wait_for(lambda: workspaces(last)[0]["size"] > 5 * 2**20)  # so it has been measured
        assert_stops_growing(last)


def test_workspaces_that_are_open_together_share_the_quota(owned):
    with owned("pair", "workspace=one") as one, owned("pair", "workspace=two") as two:
        for session in one, two:
            session.sh("true")
        one.sh(FILL.format(7, "a"))
        wait_for(lambda: sum(each["size"] for each in workspaces(one)) > 6 * 2**20)
        two.sh(FILL.format(5, "a"))
        assert_stops_growing(two)
        two.sh("rm a more")
        wait_for(lambda: two.bash("head -c 200k /dev/zero > c")["exit_code"] == 0)


def test_a_deleted_checkpoint_lasts_for_its_forks(owned):
    with owned("forker") as session:
        session.sh("echo kept > file")
        checkpoint(session, name="base")
    with owned("forker", "checkpoint=base") as forked, owned("forker") as other:
        other.call("checkpoint:delete", checkpoint="base")
        assert forked.sh("cat file") == "kept\n"


def test_a_search_that_prunes_keeps_only_what_it_still_has(gateway, owned):
    """The branches come to twice the quota, and the trunk is so long that layers are merged."""
    with owned("pruner") as session:
        for step in range(20):
            session.sh(f"touch step-{step}")
            trunk = checkpoint(session)
        kept = set(stored_items(gateway.directory))
        for _ in range(4):
            session.sh(FILL.format(4, "branch"))
            branch = checkpoint(session)
            session.call("session:restore", checkpoint=trunk)
            session.call("checkpoint:delete", checkpoint=branch)
        wait_for(lambda: set(stored_items(gateway.directory)) <= kept)
        assert session.sh("ls | wc -l") == "20\n"


def test_a_long_chain_of_small_steps_merges_seldom_and_leaves_its_large_base_alone():
    base, step = 100 * 2**20, 16 * 1024
    sizes, copied = [base], []
    for _ in range(500):
        if len(sizes) >= MAX_LAYERS:
            start, end = best_to_merge(sizes)
            copied.append(sum(sizes[start:end]))
            sizes[start:end] = copied[-1:]
        sizes.append(step)
    assert sizes[0] == base and len(copied) < 100 and sum(copied) < 4 * 500 * step


def test_a_workspace_that_cannot_be_restored_keeps_its_processes(gateway, owned):
    with owned("restorer", "workspace=w") as session:
        session.sh("touch file; kept=1")
        saved = checkpoint(session)
        [layer] = gateway.directory.glob("data/towline/checkpoints/*/items/*/files")
        layer.with_name("synced").symlink_to("absent/file")  # so that it can't be made durable
        session.error("session:restore", checkpoint=saved)
        assert session.sh("echo $kept *") == "1 file\n"


def test_nothing_stored_is_open_to_the_hosts_users(gateway, client):
    client.sh("cp /bin/true setuid; chmod 4755 setuid")
    checkpoint(client)
    assert (gateway.directory / "data/towline/checkpoints").stat().st_mode & 0o077 == 0


def test_replicas_share_what_has_a_name(tmp_path):
    config = BASH | {"storage": {"path": str(tmp_path / "data/towline")}}
    with run_gateway(tmp_path / "a", config) as one, run_gateway(tmp_path / "b", config) as other:
        with one.connect("workspace=w") as holder, other.connect() as visitor:
            holder.sh("echo shared > file")
            checkpoint(holder, name="base")
            with pytest.raises(InvalidStatus, match="409"):
                other.connect("workspace=w")
            assert "is held by" in visitor.error("workspace:delete", name="w").message

            with fork(other, "base") as forked:
                holder.call("checkpoint:delete", checkpoint="base")
                assert forked.sh("cat file") == "shared\n"

            holder.sh("echo more >> file")
            checkpoint(holder)
            one.process.kill()
            # With no gateway's help, all `files` and `state` go, and the workspace stays.
            patterns = [f"data/*/checkpoints/*/items/*/{part}" for part in ("files", "state")]
            wait_for(lambda: not any(glob.glob(each, root_dir=tmp_path) for each in patterns))
        with other.connect("workspace=w") as heir:
            assert heir.sh("cat file") == "shared\nmore\n"


def test_a_full_disk_loses_nothing_and_leaves_nothing(tmp_path):
    disk = tmp_path / "disk"
    config = BASH | {"storage": {"path": str(disk / "towline"), "reserve_mb": 0}}
    command = small_disk(towline_command(), disk, 80)
    with run_gateway(tmp_path, config, command=command) as gateway, gateway.connect() as client:
        store = Path(f"/proc/{gateway.process.pid}/root{disk}/towline/checkpoints")
        client.sh("echo before > file")
        checkpoint(client, name="before")
        kept = set(store.glob("*/items/*"))

        client.sh(FILL.format(shutil.disk_usage(store).free * 2 // 3 // 2**20, "big"))
        error = client.error("session:checkpoint", name="after")
        assert error.code == -32004 and "What was saved before is safe" in error.message
        wait_for(lambda: set(store.glob("*/items/*")) == kept)
        assert [each["name"] for each in client.call("checkpoint:list")["checkpoints"]] == [
            "before"
        ]

        client.sh("rm big; echo after > file")
        checkpoint(client, name="after")
        for name in "before", "after":
            with fork(gateway, name) as forked:
                assert forked.sh("cat file") == f"{name}\n"


def unpack_format_1(directory):
    """A store with two checkpoints of two layers each, and a workspace that began from one.

    `layers` and the workspace were written by root on bubblewrap, and `archives` on `none`.
    """
    needs.root("unpack files with their owners")
    (storage := directory / "data/towline").mkdir(parents=True)
    fixture = Path(__file__).with_name("format_1.tar.gz")
    subprocess.run(
        ["tar", "--xattrs", "--xattrs-include=*", "-xf", fixture, "-C", storage], check=True
    )
    return storage / "checkpoints"


LISTING = "find * -printf '%p %y %m %l\\n' | sort; cat new/one; stat -c '%h %Y' two"
LISTED = "link l 777 new/one\nnew d 750 \nnew/one f 640 \ntwo f 640 \nfirst\n2 1000000000\n"


@pytest.mark.parametrize(("provider", "name"), [("bubblewrap", "layers"), ("none", "archives")])
def test_format_1_opens(tmp_path, provider, name):
    store = unpack_format_1(tmp_path)
    with run_gateway(tmp_path, BASH | {"box": {"provider": provider}}) as gateway:
        with fork(gateway, name) as forked:
            assert forked.sh(LISTING) == LISTED
        if provider == "bubblewrap":
            with gateway.connect("workspace=notes") as client:
                assert client.sh("ls; cat todo") == "new\ntodo\ntwo\ntomorrow\n"
        else:
            with gateway.connect() as client:
                error = client.error("session:open", resource="box", options={"workspace": "notes"})
                assert error.code == -32003 and "need the bubblewrap provider" in error.message

        with gateway.connect() as client:
            other = "archives" if name == "layers" else "layers"
            error = client.error("session:restore", checkpoint=other)
            assert f"boxes now come from {provider}" in error.message

            for record in store.glob("*/*/checkpoint-*.json"):
                record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
            assert "format 2" in client.error("session:restore", checkpoint=name).message


@pytest.mark.slow
def test_where_no_overlay_can_be_mounted_archives_are_used_and_exported(tmp_path):
    needs.root("put the storage folder on an overlay, as in a container")
    for name in "lower", "upper", "work", "data":
        (tmp_path / name).mkdir()
    script = 'mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none data && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *towline_command()]
    with run_gateway(tmp_path, BASH, command=command) as gateway, gateway.connect() as client:
        client.sh("mkdir old; echo kept > old/file")
        checkpoint(client)
        client.sh("mv old new")
        checkpoint(client, name="moved")
        with fork(gateway, "moved") as forked:
            assert forked.sh("cat */file; ls") == "kept\nnew\n"
        with gateway.connect() as other:
            error = other.error("session:open", resource="box", options={"workspace": "w"})
        assert error.code == -32003 and "need overlayfs to work in the storage" in error.message

    subprocess.run(
        [*command, "export", "moved", "moved.tar"],
        cwd=tmp_path,
        env=towline_environment(tmp_path),
        check=True,
    )
    with tarfile.open(tmp_path / "moved.tar") as image:
        layer = image.extractfile(max(image, key=lambda member: member.size))
        with tarfile.open(fileobj=layer) as files:
            in_workspace = {m.name: m.uid for m in files if m.name.startswith("workspace/")}
    assert in_workspace == {"workspace/new": 1000, "workspace/new/file": 1000}
