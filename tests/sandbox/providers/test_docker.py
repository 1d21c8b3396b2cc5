import gc
import io
import json
import random
import subprocess
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.stapled import StapledByteStream
from hypothesis import given
from hypothesis import strategies as st

from sandbox.boxes.options import BoxOptions
from sandbox.boxes.providers.docker import ownership, raw_socket
from sandbox.boxes.providers.docker.attachment import Attachment
from sandbox.boxes.providers.docker.provider import DockerProvider
from sandbox.boxes.providers.docker.support import Support
from sandbox.config import load_config
from tests.harness import run_gateway, towline, wait_for
from tests.rigs.dockerd import IMAGE, dockerd, registry
from tests.sandbox.providers.suite import SMALL_LIMITS, ProviderSuite, assert_small_limits_hold


@pytest.fixture(scope="module")
def engine():
    with dockerd() as engine:
        yield engine


def docker_box(engine, box=None, **settings):
    settings = {"url": engine.url, "image": IMAGE} | settings
    return {"provider": "docker", "providers": {"docker": settings}} | (box or {})


@pytest.fixture
def session(engine, tmp_path):
    @contextmanager
    def session(box=None, env=None, **settings):
        config = {"box": docker_box(engine, box, **settings), "resources": {"bash": {}}}
        with run_gateway(tmp_path, config, env=env) as gateway, gateway.connect() as client:
            yield client

    return session


def containers(engine):
    return {container["Id"] for container in engine.client.containers(all=True)}


def archive(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return content.getvalue()


@pytest.mark.slow
def test_a_checkpoint_holds_only_the_changes_to_the_image(session):
    with session() as client:
        client.sh("rm /usr/bin/yes; rm -r /etc/skel; mv /etc/default /srv; echo x >> /etc/shells")
        look = "find /etc /srv /usr/bin | sort | md5sum; tail -1 /etc/shells"
        seen = client.sh(look)
        for _ in range(2):  # the second is of a restored box
            saved = client.call("session:checkpoint")["checkpoint"]
            client.sh("rm /usr/bin/tac")
            client.call("session:restore", checkpoint=saved)
            assert client.sh(look) == seen
        assert all(each["size"] < 2**20 for each in client.call("checkpoint:list")["checkpoints"])


@pytest.mark.slow
def test_a_checkpoint_keeps_to_its_image_when_the_name_moves(session, engine):
    def move_name(version):
        container = engine.client.create_container(IMAGE, ["true"])["Id"]
        engine.client.put_archive(container, "/", archive({"version": version}))
        image = engine.client.commit(container, "moving")["Id"]
        engine.client.remove_container(container)
        return image

    first = move_name(b"1")
    with session(image="moving") as client:
        assert client.call("session:open", resource="box")["image_id"] == first
        saved = client.call("session:checkpoint")["checkpoint"]
        move_name(b"2")
        client.call("session:restore", checkpoint=saved)
        assert client.sh("cat /version") == "1"
        client.call("session:checkpoint", name="old")
        client.call("session:reset")
        assert client.sh("cat /version") == "2"
        wait_for(lambda: len(containers(engine)) == 1)
        engine.client.remove_image(first)
        assert "has gone" in client.error("session:restore", checkpoint="old").message


class TestDocker(ProviderSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls, engine):
        return docker_box(engine)

    @pytest.fixture
    def places(self, engine):
        return lambda: containers(engine)


def test_a_box_is_confined_and_limited(session, engine, tmp_path):
    proxies = {"proxies": {"default": {"ftpProxy": "http://me:hunter2@proxy.invalid"}}}
    (tmp_path / "docker").mkdir()
    (tmp_path / "docker/config.json").write_text(json.dumps(proxies))
    env = {"DOCKER_CONFIG": str(tmp_path / "docker")}
    with session({"limits": SMALL_LIMITS}, env=env) as client:
        status = client.sh("cat /proc/self/status")
        assert "CapBnd:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
        assert client.sh("ls /sys/class/net") == "lo\n"
        assert "hunter2" not in client.sh("env")
        assert_small_limits_hold(client)
        (container,) = containers(engine)
        assert engine.client.inspect_container(container)["LogPath"] == ""


def test_a_user_other_than_root_owns_its_directories(session):
    # git refuses a repository in a directory of someone else's.
    with session(user="nobody") as client:
        assert client.sh("stat -c %U:%G /workspace ~") == "nobody:nogroup\n" * 2


def test_a_session_chooses_its_user_limits_and_mounts(session, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/set").write_text("rows\n")
    with session({"mounts": [{"source": "data", "target": "/data", "name": "data"}]}) as client:
        assert client.bash("ls /data")["exit_code"]
        assert "SETUID" in client.error("bash:exec", argv=["id"], user="nobody").message
        client.call("session:reset")
        options = {"user": "nobody", "cwd": "task", "mounts": ["data"], "limits": SMALL_LIMITS}
        client.call("session:open", resource="box", options=options)
        assert client.sh("id -un; pwd; cat /data/set") == "nobody\n/workspace/task\nrows\n"
        assert_small_limits_hold(client)


def test_the_operator_decides_which_users_there_are(session):
    with session(user="root", capabilities=["SETUID", "SETGID", "KILL"]) as client:
        refusal = client.error("session:open", resource="box", options={"user": "nobody"})
        assert "box.providers.docker.user" in refusal.message
        client.call("session:reset")
        assert client.call("bash:exec", argv=["id", "-un"], user="nobody")["stdout"] == "nobody\n"
        assert client.call("bash:exec", argv=["sleep", "60"], user="1", timeout=0.1)["timed_out"]


def test_files_are_on_disk_and_may_exceed_memory(session):
    with session({"limits": {"memory_mb": 100, "disk_mb": 400}}) as client:
        client.sh("V=kept; for d in /workspace ~ /tmp; do head -c 50M /dev/zero > $d/big; done")
        assert client.sh("cat big ~/big /tmp/big | wc -c; echo $V") == f"{150 * 2**20}\nkept\n"


#: Each writes at most 400 MB, unless it is stopped.
FILLERS = {
    "two directories": "for i in {1..20}; do for d in . /tmp; do"
    " head -c 10M /dev/zero > $d/fill$i || exit; sleep 0.1; done; done",
    "the image": "for i in {1..40}; do head -c 10M /dev/zero >/opt/fill$i || exit; sleep .1; done",
    "a volume": "for i in {1..40}; do head -c 10M /dev/zero >/data/fill$i || exit; sleep .1; done",
    "one file": "head -c 400M /dev/zero > fill",
    "preallocation": "fallocate -l 400M fill",
    "empty files": "for i in {1..100}; do touch fill$i-{1..1000}; sleep 0.05; done",
    "deleted files": "python3 -c 'import tempfile, time\n"
    "for file in [tempfile.TemporaryFile() for _ in range(40)]:\n"
    " file.write(bytes(10 << 20)); time.sleep(0.1)'",
}


@pytest.fixture(scope="module")
def small_disks(engine, tmp_path_factory):
    draft = engine.client.create_container(IMAGE, ["true"])
    engine.client.commit(draft, "with-volume", changes="VOLUME /data")
    engine.client.remove_container(draft)
    box = docker_box(engine, {"limits": SMALL_LIMITS}, image="with-volume")
    config = {"box": box, "resources": {"bash": {}, "file": {}}}
    with run_gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
        yield gateway


def run_filler(client, script):
    client.call("file:write", path="/filler", content=script)
    return client.bash("bash /filler")


@pytest.mark.parametrize("filler", FILLERS)
def test_a_full_disk_stops_the_writer_and_loses_nothing(small_disks, engine, filler):
    with small_disks.connect() as client, small_disks.connect() as bystander:
        for session in client, bystander:
            session.sh("V=variable; echo file > kept")
        result = run_filler(client, FILLERS[filler])
        assert result["exit_code"] != 0 and result["limit"] == "disk", result
        bystander.sh("head -c 10M /dev/zero > more")
        client.sh("find /workspace /tmp /opt /data -name 'fill*' -delete")
        for session in client, bystander:
            assert (
                session.sh("head -c 5M /dev/zero > new && cat kept; echo $V") == "file\nvariable\n"
            )
    wait_for(lambda: not containers(engine) and not engine.client.volumes()["Volumes"])


def test_a_box_that_evades_every_restraint_is_ended(session):
    # The files are sparse, so the engine counts what the test's host never has to store.
    script = (
        "(ulimit -Sf unlimited; truncate -s 2G /opt/$RANDOM$RANDOM); sleep 0.3; "
        "(ulimit -Sf unlimited; truncate -s 2G /opt/$RANDOM$RANDOM)"
    )
    with session({"limits": {"disk_mb": 5}}, disk_check_interval=0.1) as client:
        failure = client.error("bash:run", command=f"{script}; sleep 1; {script}; sleep 50")
        assert "box.limits.disk_mb" in failure.message


@pytest.mark.slow
def test_when_the_engines_disk_runs_short_the_largest_box_is_stopped(tmp_path):
    with dockerd(before="mount -t tmpfs -o size=1000M data $DATA") as engine:
        config = {"box": docker_box(engine), "resources": {"bash": {}, "file": {}}}
        with (
            run_gateway(tmp_path, config) as gateway,
            gateway.connect() as client,
            gateway.connect() as bystander,
        ):
            bystander.sh("head -c 10M /dev/zero > kept")
            client.sh("free=$(df -m --output=avail / | tail -1); fallocate -l $((free - 130))M big")
            result = run_filler(client, FILLERS["the image"].replace("10M", "2M"))
            assert result["limit"] == "disk", result
            failure = client.error("file:write", path="more", content="x" * 100_000)
            assert "storage.reserve_mb" in failure.message
            assert bystander.sh("cp kept copy && wc -c < copy") == f"{10 * 2**20}\n"


@pytest.mark.skipif(not Path("/sys/fs/cgroup/pids").is_mount(), reason="needs cgroup v1")
@pytest.mark.slow
def test_limits_that_the_engine_discards_are_not_reported_as_enforced(tmp_path):
    with dockerd(before="umount /sys/fs/cgroup/memory /sys/fs/cgroup/pids") as engine:
        config = {"box": docker_box(engine, {"limits": SMALL_LIMITS}), "resources": {"bash": {}}}
        with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
            assert client.bash("python3 -c 'bytearray(300_000_000)'")["limit"] == "memory"
            assert "can't enforce memory_mb, processes of" in gateway.log
        report = towline(tmp_path, "doctor").stdout
        assert "processes: not limited" in report and "for each process, by rlimit" in report


def test_a_rootless_engine_without_cgroups_enforces_nothing():
    info = {"MemoryLimit": True, "PidsLimit": True, "CPUShares": True}
    assert Support.from_info(info | {"CgroupDriver": "systemd"}) == Support(True, True, True, False)
    assert Support.from_info(info | {"CgroupDriver": "none"}) == Support(False, False, False, False)


@pytest.mark.parametrize(("option", "is_root"), [("name=rootless", True), ("name=cgroupns", False)])
def test_only_a_rootless_engine_writes_to_mounts_as_root(tmp_path, option, is_root):
    box = {"provider": "docker", "mounts": [{"source": ".", "writable": True}]}
    (tmp_path / "config.json").write_text(json.dumps({"box": box}))
    provider = DockerProvider("docker", load_config(tmp_path / "config.json", {}))
    provider._engine = SimpleNamespace(support=Support.from_info({"SecurityOptions": [option]}))
    assert (provider._options(BoxOptions())["user"] == "0:0") is is_root


def test_closing_the_attached_socket_ends_the_containers_stdin(engine):
    container = engine.client.create_container(IMAGE, ["cat"], stdin_open=True)["Id"]
    gc.disable()  # which would close a forgotten copy of the socket
    try:
        with raw_socket.attach(engine.client, container):
            engine.client.start(container)
        assert engine.client.wait(container, timeout=20)["StatusCode"] == 0
    finally:
        gc.enable()
        engine.client.remove_container(container, force=True)


def test_a_session_picks_a_listed_image_and_finds_it_as_it_was_built(session, engine):
    draft = engine.client.create_container(IMAGE, ["true"])
    engine.client.put_archive(draft, "/", archive({"workspace/task": b"fix it", "src/app": b""}))
    changes = 'ENV FLAVOUR=task\nENTRYPOINT ["false"]\nCMD ["ignored"]'
    engine.client.commit(draft, "task", changes=changes)
    engine.client.remove_container(draft)
    with session(images=["task"]) as client:
        refusal = client.error("session:open", resource="box", options={"image": "other"})
        assert refusal.code == -32005 and "task" in refusal.message
        client.call("session:open", resource="box", options={"image": "task"})
        assert client.sh("echo $FLAVOUR >> /src/app; cat /src/app task") == "task\nfix it"


def test_a_missing_image_is_pulled_with_progress(session, engine):
    with registry(engine) as address:
        name, absent = f"{address}/no-python", f"{address}/absent"
        noise = archive({"noise": random.Random(0).randbytes(3_000_000)})
        engine.client.import_image_from_data(noise, name)
        assert "digest" in engine.client.push(name)
        engine.client.remove_image(name)
        with session(image=name, images=[absent]) as client:
            failure = client.failure(call := client.start("bash:run", command="true"))
            assert failure.code == -32003 and "python3" in failure.message
            assert any(" of 3 MB" in event["data"]["message"] for event in client.events(call))
            assert engine.client.images(name)
            failure = client.error("session:open", resource="box", options={"image": absent})
            assert f"can't pull {absent}" in failure.message
            wait_for(lambda: not containers(engine))


def test_mounts_hide_the_configuration_and_get_no_files_of_root(session, tmp_path):
    (tmp_path / "out/docs/api").mkdir(parents=True)
    (tmp_path / "data/towline/private").mkdir(parents=True)
    for directory in tmp_path, tmp_path / "out":
        directory.chmod(0o777)
    mounts = [
        {"source": ".", "target": "/project"},
        {"source": "out/docs/api", "target": "/out/docs/api"},
        {"source": "out", "target": "/out", "writable": True},
    ]
    with session({"mounts": mounts}) as client:
        assert client.sh("cat /project/config.json; touch here /out/made") == ""
        assert "Read-only" in client.bash("touch /project/made")["stderr"]
        assert "not permitted" in client.bash("chmod u+s /out/made")["stderr"]
        assert client.sh("ls /project/data/towline") == ""
        assert "Read-only" in client.bash("touch /out/docs/api/made")["stderr"]
        assert "busy" in client.bash("mv /out/docs /out/moved")["stderr"]
    assert (tmp_path / "out/made").stat().st_uid != 0


def test_a_start_sweeps_only_what_dead_gateways_left(session, engine):
    with subprocess.Popen(["true"]) as ended:
        dead = {ownership.PID_LABEL: str(ended.pid)}
    ours = ownership.our_labels()
    abandoned, *kept = (
        engine.client.create_container(IMAGE, ["true"], labels=labels)["Id"]
        for labels in (ours | dead, ours, dead | {ownership.HOST_LABEL: "elsewhere"}, {})
    )
    with session():
        assert abandoned not in containers(engine) and containers(engine) >= set(kept)
    for container in kept:
        engine.client.remove_container(container)


@pytest.mark.parametrize(("state", "abandoned"), [("created", True), ("running", False)])
def test_an_old_container_of_another_host_goes_only_if_stopped(state, abandoned):
    labels = {ownership.HOST_LABEL: "elsewhere"}
    container = {"Labels": labels, "State": state, "Created": time.time() - 7200}
    assert ownership.is_abandoned(container) is abandoned


def test_an_engine_that_is_not_there_is_named(tmp_path):
    box = {"provider": "docker", "providers": {"docker": {"url": f"unix://{tmp_path}/none"}}}
    with run_gateway(tmp_path, {"box": box, "resources": {"bash": {}}}) as gateway:
        with gateway.connect() as client:
            failure = client.error("bash:run", command="true")
        assert failure.code == -32003 and "No Docker engine answers" in failure.message


@given(
    st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=30))),
    st.integers(1, 50),
    st.integers(1, 50),
)
def test_stdout_is_recovered_however_the_frames_arrive(frames, piece, max_bytes):
    wire = b"".join(bytes([kind, 0, 0, 0]) + len(data).to_bytes(4) + data for kind, data in frames)

    async def read():
        sender, receiver = anyio.create_memory_object_stream(len(wire))
        with sender:
            for at in range(0, len(wire), piece):
                sender.send_nowait(wire[at : at + piece])
        stdout = b""
        socket = StapledByteStream(sender, BufferedByteReceiveStream(receiver))
        async with Attachment(socket) as attachment:
            with pytest.raises(anyio.EndOfStream):
                while True:
                    stdout += await attachment.receive(max_bytes)
        return stdout

    assert anyio.run(read) == b"".join(data for kind, data in frames if kind == 1)
