"""Files and folders through the Python client and `towline cp`."""

import asyncio
import json
import os
import resource
import subprocess
import threading
from contextlib import asynccontextmanager

import pytest
from websockets.asyncio.server import serve

from gateway.client import ConnectionLost, ToolError, connect, connect_sync, local_files
from tests.gateway.relay import Relay
from tests.harness import towline, towline_command, towline_environment, wait_for
from tests.sandbox.files.drafts import drafts_in_boxes, drafts_of

MB = 1024 * 1024
LARGE = 64 * MB
#: Prints all that a copy of a folder must keep.
DESCRIBE = "find . -printf '%p %y %m %l\\n' -type f -exec sha256sum {} + | LC_ALL=C sort"
MAKE_TREE = """
mkdir -p tree/{.git/objects,node_modules/x,empty,sealed,many}; cd tree
echo '*' > .gitignore; echo é > 'a b é'; echo x > node_modules/x/i.js; echo s > sealed/s; : > ./~
echo o > .git/objects/o; chmod 444 .git/objects/o; echo 'echo hi' > run; chmod 750 run
head -c 2500000 /dev/urandom > large; touch many/{1..30}; chmod 555 sealed; chmod 700 empty .
ln -s ../run node_modules/bin; ln -s sealed to-folder; ln -s absent dangling; cd ..
"""


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def large(tmp_path):
    with (path := tmp_path / "large").open("wb") as file:
        file.truncate(LARGE)
    return path


async def sh(session, command):
    result = await session.call("bash:run", command=command)
    assert result["exit_code"] == 0, result
    return result["stdout"]


def local_sh(folder, command):
    return subprocess.check_output(["bash", "-ec", command], cwd=folder, text=True)


async def under_way(transfer, drafts):
    """Start a transfer. It stands still from when this returns to the caller's next `await`."""
    task = asyncio.create_task(transfer)
    while not drafts():
        assert not task.done(), task.result()
        await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("harm", ["cancel", "shrink", "grow", "rewrite"])
async def test_an_upload_that_fails_leaves_the_old_file(gateway, url, large, harm):
    async with connect(url) as session:
        await sh(session, "echo old > a")
        task = await under_way(session.upload(large, "a"), lambda: drafts_in_boxes(gateway))
        if harm == "cancel":
            task.cancel()
        elif harm == "rewrite":
            local_sh(large.parent, "echo x | dd of=large conv=notrunc status=none")
        else:
            os.truncate(large, MB if harm == "shrink" else LARGE + 1)
        with pytest.raises(asyncio.CancelledError if harm == "cancel" else OSError):
            await task
        await asyncio.to_thread(wait_for, lambda: not drafts_in_boxes(gateway))
        assert await sh(session, "cat a; ls -A") == "old\na\n"


async def test_an_upload_from_a_joined_socket_is_cut_off(gateway, url, large):
    async with connect(url) as owner:
        await sh(owner, "echo old > a")
        with Relay(gateway.port) as relay:
            async with connect(relay.url, gateway.token, session=owner.id) as guest:
                task = await under_way(guest.upload(large, "a"), lambda: drafts_in_boxes(gateway))
                relay.cut()
                with pytest.raises(ConnectionLost):
                    await task
        wait_for(lambda: not drafts_in_boxes(gateway))
        assert await sh(owner, "cat a; ls -A") == "old\na\n"


async def test_an_upload_goes_on_when_a_lingering_session_resumes(gateway, tmp_path):
    data = os.urandom(12 * MB)
    with Relay(gateway.port) as relay:
        async with connect(relay.url, gateway.token, linger=30) as session:
            await sh(session, "echo old > a")
            task = await under_way(session.upload(data, "a"), lambda: drafts_in_boxes(gateway))
            relay.cut()
            with gateway.connect(f"session={session.id}") as guest:
                assert guest.sh("cat a; ls -A") == "old\na\n"
            await task
            assert await session.download("a") == data
        assert relay.connections == 2


async def test_two_uploads_to_one_path_leave_one_of_them(url):
    contents = [os.urandom(9 * MB), os.urandom(9 * MB)]
    async with connect(url) as session:
        await asyncio.gather(*(session.upload(content, "a") for content in contents))
        assert await session.download("a") in contents


def test_sources_that_tell_no_size_are_uploaded(url, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    data = os.urandom(2 * MB + 1)
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    with connect_sync(url) as session:
        session.upload(pipe, "a")
        assert session.download("a") == data
        session.upload("/proc/version", "a")
        assert session.download("a").startswith(b"Linux")


@pytest.mark.parametrize("drafts", ["unnamed", "named"])
@pytest.mark.parametrize("harm", ["cancel", "close", "shrink"])
async def test_a_download_that_fails_leaves_the_old_file(
    gateway, url, tmp_path, monkeypatch, harm, drafts
):
    if drafts == "named":
        monkeypatch.setattr(local_files, "_UNNAMED", 0)  # as on macOS
    (target := tmp_path / "a").write_text("old")

    def written():
        return [each for each in drafts_of(os.getpid()) if each.stat().st_size > MB // 2]

    async with connect(url) as session:
        await sh(session, f"head -c {LARGE} /dev/zero > a")
        task = await under_way(session.download("a", target), written)
        if harm == "cancel":
            task.cancel()
        elif harm == "close":
            await session.close()
        else:
            with gateway.connect(f"session={session.id}") as guest:
                guest.sh(": > a")
        errors = {"cancel": asyncio.CancelledError, "close": ConnectionLost, "shrink": ToolError}
        with pytest.raises(errors[harm]):
            await task
    assert (target.read_text(), os.listdir(tmp_path), written()) == ("old", ["a"], [])


async def test_folders_go_and_come_with_their_modes_and_links(url, tmp_path):
    local_sh(tmp_path, MAKE_TREE)
    expected = local_sh(tmp_path / "tree", DESCRIBE)
    async with connect(url) as session:
        for _ in range(2):  # the second time, over read-only files and folders
            sent = await session.upload(tmp_path / "tree", "x/tree")
            assert await sh(session, f"(cd x/tree; {DESCRIBE})") == expected
            assert await session.download("x/tree", tmp_path / "back") == sent
            assert local_sh(tmp_path / "back", DESCRIBE) == expected
    assert (sent["path"], sent["files"], sent["skipped"]) == ("/workspace/x/tree", 38, [])


@pytest.mark.parametrize("now", ["echo new > sub/config", "mkdir sub/config; touch sub/config/x"])
async def test_an_upload_writes_through_no_link_below_its_target(url, tmp_path, now):
    linked = "mkdir defaults" if "mkdir" in now else "echo old > defaults"
    local_sh(tmp_path, f"mkdir sub; {linked}; ln -s ../defaults sub/config")
    async with connect(url) as session:
        await session.upload(tmp_path, "real")
        before = await sh(session, f"ln -s real app; {DESCRIBE}")
        await session.upload(tmp_path, "app")  # the target itself may be a link
        local_sh(tmp_path, f"rm sub/config; {now}")
        with pytest.raises(ToolError, match="sub/config is a link"):
            await session.upload(tmp_path, "app")
        assert await sh(session, DESCRIBE) == before


async def test_a_download_applies_the_umask(url, tmp_path):
    os.umask(0o027)
    async with connect(url) as session:
        await sh(session, "mkdir -p a/b; touch a/b/c a/d; chmod -R 777 a; chmod 666 a/d")
        for _ in range(2):
            await session.download("a", tmp_path / "new/a")
        await session.download("a/d", tmp_path / "d", copy_mode=True)
    modes = local_sh(tmp_path, "stat -c %a new/a new/a/b new/a/b/c new/a/d d")
    assert modes.split() == ["750", "750", "750", "640", "640"]


@pytest.mark.parametrize("make", ["touch", "mkdir"])
async def test_a_name_that_is_not_utf8_is_named_as_the_cause(url, tmp_path, make):
    async with connect(url) as session:
        await sh(session, f"{make} real\ufffd; ln -s $'caf\\xe9' link; ln -s . $'link\\xe9'")
        assert len((await session.download(".", tmp_path))["skipped"]) == 2
        assert os.listdir(tmp_path) == ["real\ufffd"]
        await sh(session, f"{make} $'caf\\xe9'")
        with pytest.raises(ToolError, match=r"caf.*is not UTF-8"):
            await session.download(".", tmp_path)


async def test_a_folder_of_many_pages_comes_whole(url, tmp_path):
    async with connect(url) as session:
        await sh(session, "touch $(seq -f '%0200g' 500)")
        await session.download(".", tmp_path)
    assert len(os.listdir(tmp_path)) == 500


async def test_a_download_stays_inside_its_folder(url, tmp_path):
    (target := tmp_path / "target").mkdir(0o700)
    (outside := tmp_path / "outside").mkdir()
    async with connect(url) as session:
        await sh(session, f"ln -s {outside} a; ln -s ../outside b; ln -s . c; ln -s c/.. d")
        await sh(session, "mkfifo e; touch f; chmod 4755 f; chmod 777 .")
        result = await session.download(".", target)
        assert [each["path"] for each in result["skipped"]] == ["a", "b", "d", "e"]
        assert local_sh(target, "ls -A; stat -c %a . f") == "c\nf\n700\n755\n"

        (target / "g").symlink_to(outside)
        for command in ("mkdir g; touch g/x", "rm -r g; touch g"):
            await sh(session, command)
            with pytest.raises(OSError, match="is a link"):
                await session.download(".", target)
    assert os.listdir(outside) == []


@asynccontextmanager
async def scripted_session(results):
    """Its server answers from `results`, after notifications that no client knows."""

    async def answer(socket):
        async for frame in socket:
            request = json.loads(frame)
            for params in ({"id": request["id"], "news": 1}, [1], {"type": 2}):
                await socket.send(json.dumps({"method": "later:news", "params": params}))
            await socket.send(
                json.dumps({"id": request["id"], "result": results[request["method"]]})
            )

    results["session:info"] = {"id": "1"}
    async with (
        serve(answer, "127.0.0.1", 0) as server,
        connect(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}") as session,
    ):
        yield session


@pytest.mark.parametrize("name", ["..", "../x", "/x", "a/b", "a/", "", "."])
async def test_a_listing_with_a_path_for_a_name_is_refused(tmp_path, name):
    entries = [{"name": name, "type": "file", "size": 0}]
    listing = {"path": "/w", "mode": 0o755, "entries": entries, "truncated": False, "skipped": []}
    async with scripted_session({"file:list": listing}) as session:
        with pytest.raises(ToolError, match="can't be saved"):
            await session.download(".", tmp_path)


async def test_unknown_notifications_are_ignored():
    async with scripted_session({"echo": 7}) as session:
        call = session.stream("echo")
        assert (await call.next_event(), await call.result()) == (None, 7)


async def test_a_session_needs_no_with(url):
    session = await connect(url)
    guest = connect_sync(url, session=session.id)
    assert guest.id == session.id == (await session.call("session:info"))["id"]
    guest.upload(b"\0bytes", "a")
    for _ in range(2):
        guest.close()
    assert await session.download("a") == b"\0bytes"
    for _ in range(2):
        await session.close()
    with pytest.raises(ConnectionLost):
        await session.call("session:info")
    with pytest.raises(ConnectionLost):
        guest.call("session:info")


def test_cp_copies_as_cp_does(gateway, client, tmp_path):
    id = client.call("session:info")["id"]

    def cp(*words):
        return towline(tmp_path, "cp", "--url", gateway.url, *words)

    local_sh(tmp_path, "mkdir app out; echo hi > app/run; chmod 750 app/run")
    for words in (
        ["app", f"{id}:"],
        ["app/.", ":app2/", "--session", id],
        ["app/run", f"{id}:renamed"],
        [f"{id}:app", "out"],
        [f"{id}:renamed", "out"],
        [f"{id}:renamed", "new/folder/"],
        [f"{id}:app", "other/"],
    ):
        assert (done := cp(*words)).returncode == 0, done.stderr
    assert client.sh("stat -c %a app/run app2/run renamed") == "750\n" * 3
    assert (
        local_sh(tmp_path, "stat -c %a out/{app/run,renamed} new/*/renamed other/app/run")
        == "750\n" * 4
    )

    client.sh("ln -s /etc app/link")
    for words, code, message in (
        ([f"{id}:app", "out"], 1, "Skipped 'link'"),
        ([f"{id}:absent", "out"], 125, "No such file"),
        (["app", "out"], 125, "SESSION:PATH"),
        (["app", ":app"], 125, "Name a live session"),
    ):
        done = cp(*words)
        assert (done.returncode, message in done.stderr) == (code, True), done.stderr


@pytest.mark.parametrize("harm", ["kill", "no room"])
def test_cp_leaves_the_old_file_and_nothing_else(gateway, client, tmp_path, harm):
    client.sh(f"head -c {4 * LARGE} /dev/zero > a")
    (tmp_path / "a").write_text("old")
    source = f"{client.call('session:info')['id']}:a"
    command = towline_command("cp", "--url", gateway.url, source, "a")
    with subprocess.Popen(command, cwd=tmp_path, env=towline_environment(tmp_path)) as process:
        wait_for(lambda: drafts_of(process.pid))
        if harm == "kill":
            process.kill()
        else:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (MB, MB))
    assert process.returncode == (-9 if harm == "kill" else 125)
    assert ((tmp_path / "a").read_text(), os.listdir(tmp_path)) == ("old", ["a"])
