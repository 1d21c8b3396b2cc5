"""Indexing keeps to the limits on the disk, and copes when a disk is full."""

import base64
import os
import shutil
from pathlib import Path

import pytest

from tests.harness import run_gateway, towline_command
from tests.sandbox.limits.hosts import small_disk
from tests.sandbox.rag.helpers import ids, serving, whole
from tests.sandbox.rag.test_ownership import connect, put, refusal, with_tokens

MIB = 2**20


def noise(size):
    """Text that takes at least this many bytes on disk."""
    return base64.b64encode(os.urandom(size)).decode()


def seen_by(gateway, path):
    """A path in the gateway's mount namespace."""
    return Path(f"/proc/{gateway.process.pid}/root{path}")


def test_nobody_indexes_into_the_host_s_reserve(tmp_path):
    command = small_disk(towline_command(), tmp_path / "store", 100)  # so the reserve is 10 MiB
    with (
        run_gateway(tmp_path, with_tokens(shared=["team"]), command=command) as gateway,
        connect(gateway, "main") as main,
        connect(gateway, "a", owner="ann") as ann,
    ):
        put(main, "walrus")
        put(ann, "walrus")
        store = seen_by(gateway, tmp_path / "store")
        (store / "filler").write_bytes(bytes(shutil.disk_usage(store).free - 15 * MIB))
        for client in main, ann:
            for collection in "default", "new", "team":
                failure = refusal(client, collection)
                assert failure.code == -32004 and "storage.reserve_mb" in failure.message
            assert ids(client, "walrus") == ["1"]
            put(client, "penguin", "session")
        assert ann.call("rag:delete", drop=True) == {"deleted": 1}
        (store / "filler").unlink()
        put(main, "penguin", "new")


@pytest.mark.slow
def test_new_owners_do_not_take_a_token_past_its_limit(tmp_path):
    config = with_tokens(max_token_mib=1)
    with run_gateway(tmp_path, config) as gateway:
        for name in "ann", "bo":
            with connect(gateway, "a", owner=name) as client:
                put(client, noise(MIB // 2 if name == "bo" else MIB // 8))
        with connect(gateway, "a", owner="cy") as cy:
            assert "max_token_mib" in refusal(cy, "default").message
    with run_gateway(tmp_path, config) as gateway, connect(gateway, "a", owner="di") as di:
        failure = refusal(di, "default")
        assert failure.code == -32004 and "max_token_mib" in failure.message
        with connect(gateway, "b", owner="di") as another_token_s:
            put(another_token_s, "x")
        with connect(gateway, "a", owner="bo") as bo:
            bo.call("rag:delete", drop=True)
        put(di, "x")


def test_shared_collections_together_have_one_owner_s_limit(tmp_path):
    with (
        run_gateway(tmp_path, with_tokens(shared=["team-*"], max_owner_mib=1)) as gateway,
        connect(gateway, "main") as main,
        connect(gateway, "a") as a,
        connect(gateway, "b", ttl=60) as anonymous,
    ):
        put(main, noise(MIB), "private")
        put(a, noise(MIB), "team-1")
        for client in a, anonymous:
            failure = refusal(client, "team-2")
            assert failure.code == -32004 and "shared collections" in failure.message
        put(a, "x")
        put(main, "x", "team-2")


def test_a_file_that_the_temporary_folder_cannot_hold_is_skipped_and_the_rest_stored(tmp_path):
    config = serving(embedder=None)
    config["resources"]["upload"] = {"backend_class": "tests.sandbox.rag.upload.Upload"}
    temp = tmp_path / "temp"
    command = small_disk(towline_command(), temp, 10)
    with (
        run_gateway(tmp_path, config, command=command, env={"TMPDIR": str(temp)}) as gateway,
        gateway.connect() as client,
    ):
        client.call("upload:shell", command="echo walrus > small.txt")
        free = shutil.disk_usage(seen_by(gateway, temp)).free
        # A file is there once as the gateway reads it, twice when the engine has it, and then as
        # text too. Each of these sizes fills the folder at another of those stages.
        for megabytes in 12, 6, 4:
            client.call("upload:shell", command=f"yes penguin | head -c {megabytes}M > large.txt")
            result = client.call("rag:index", paths=["large.txt", "small.txt"])
            [skipped] = result["skipped"]
            assert skipped["path"] == "large.txt" and "TMPDIR" in skipped["reason"]
            assert (result["documents"], whole(client, "small.txt")) == (1, "walrus\n")
            assert shutil.disk_usage(seen_by(gateway, temp)).free == free
