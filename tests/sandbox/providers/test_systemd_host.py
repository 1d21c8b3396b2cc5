"""The gateway on the kind of host that most users have: systemd and cgroup v2. Also quotas."""

import json
import shlex
import time
from contextlib import contextmanager, suppress

import pytest

from tests.harness import ROOT, TOKEN, Gateway, wait_for
from tests.rigs.dockerd import IMAGE
from tests.rigs.guest import PORT, guest
from tests.rigs.rootfs import tarball

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CGROUP = "/sys/fs/cgroup/system.slice/towline.service"
LIMITS = {"memory_mb": 200, "processes": 30, "disk_mb": 20}
#: Each process keeps within `memory_mb`, so only a cgroup stops them.
HOG = "python3 -c 'import os, time; os.fork(); os.fork(); b = b\"x\" * (90 << 20); time.sleep(9)'"
#: For each filesystem, how to make it and how to mount it with project quotas.
QUOTAS = {"xfs": "mkfs.xfs -q", "ext4": "mkfs.ext4 -q -O quota,project"}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with guest(tmp_path_factory.mktemp("guest")) as host:
        host.sh("useradd --system --home-dir /var/lib/towline towline")
        host.copy(ROOT / "deploy/towline.service", "/etc/systemd/system/towline.service")
        host.write("/etc/towline/environment", f"TOWLINE_TOKEN={TOKEN}\n")
        yield host


@contextmanager
def service(host, overrides="", box=None, **config):
    """Run the shipped unit, with some lines of [Service] overridden."""
    config |= {
        "server": {"host": "0.0.0.0", "port": PORT},
        "box": {"provider": "bubblewrap", "spares": 0, "limits": LIMITS} | (box or {}),
        "resources": {"bash": {}},
    }
    host.write("/etc/towline/config.json", json.dumps(config))
    drop_in = f"[Service]\nRestart=no\nStandardError=truncate:/run/towline.log\n{overrides}\n"
    host.write("/etc/systemd/system/towline.service.d/test.conf", drop_in)
    host.sh("systemctl daemon-reload; systemctl start towline")
    gateway = Gateway(None, f"ws://127.0.0.1:{host.port}", None, "")

    def is_ready():
        with suppress(OSError):
            return gateway.get("/readyz")[0] == 200
        assert host.sh("systemctl is-active towline || cat /run/towline.log") == "active\n"
        return time.sleep(1)

    try:
        wait_for(is_ready, 600)
        yield gateway
    finally:
        host.sh("systemctl stop towline")
    assert "Traceback" not in host.sh("cat /run/towline.log")


@contextmanager
def filesystem(host, kind, options="prjquota"):
    host.sh(f"truncate -s 2G /fs.img; {QUOTAS[kind]} /fs.img; mount -m -o {options} /fs.img /fs")
    try:
        yield "/fs"
    finally:
        host.sh("umount -l /fs; rm /fs.img")


def python(host, code, prefix=""):
    return host.sh(f"cd /; {prefix} python3 -c {shlex.quote(code)}").strip()


def test_with_the_shipped_unit_limits_hold_and_a_kill_leaves_nothing(host):
    with service(host) as gateway, gateway.connect() as hog, gateway.connect() as neighbour:
        assert "memory: 200 MB, by cgroup v2" in host.sh("cat /run/towline.log")
        neighbour.sh("V=variable; echo file > kept")

        assert hog.bash(f"{HOG} | cat; false")["limit"] == "memory"  # `cat` waits for all four
        assert "oom_kill 0" not in host.sh(f"cat {CGROUP}/memory.events")
        assert neighbour.sh("cat kept; echo $V") == "file\nvariable\n"

        threads = "import threading; [threading.Timer(5, int).start() for _ in range(60)]"
        assert hog.bash(f"python3 -c '{threads}'")["limit"] == "processes"

        # On one core, eight spinners would leave a ninth of it to a neighbour without cgroups.
        hog.sh("for i in {1..8}; do taskset 1 timeout 60 sh -c 'while :; do :; done' & done")
        spin = "import time\nend, used = time.time() + 5, time.process_time()\n"
        spin += "while time.time() < end: pass\nprint((time.process_time() - used) / 5)"
        assert float(neighbour.sh(f"taskset 1 python3 -c '{spin}'")) > 0.3

        assert host.sh("find /var/lib/towline -name kept")
        host.sh("systemctl kill --kill-whom=main --signal=KILL towline")
        wait_for(lambda: host.sh("systemctl is-active towline || true") == "failed\n")
        assert host.sh(f"pgrep -u towline || true; ls -d {CGROUP} 2>/dev/null || true") == ""
        assert host.sh("ls -A /var/lib/towline/boxes") == ""


def test_without_delegation_it_falls_back_and_says_so(host):
    # Root may write to its cgroup, delegated or not.
    with (
        service(host, "User=root\nDelegate=no\nOOMPolicy=stop") as gateway,
        gateway.connect() as client,
    ):
        log = host.sh("cat /run/towline.log")
        assert "systemd has not delegated towline.service" in log and "by cgroup" not in log
        assert client.bash("python3 -c 'bytearray(300 << 20)'")["limit"] == "memory"
        assert client.sh("echo alive") == "alive\n"
        assert host.sh(f"find {CGROUP} -mindepth 1 -type d") == ""


def test_delegation_is_recognised_under_a_users_own_manager(host):
    judge = """
from sandbox.boxes.linux import cgroup_mounts as m
(own,) = m.own_cgroups()
print(m.why_not_divisible(own), m.why_controllers_are_missing(own))"""
    host.sh("useradd -u 1500 user; systemctl start user@1500")
    run = "setpriv --reuid=1500 --regid=1500 --clear-groups env XDG_RUNTIME_DIR=/run/user/1500 "
    run += "DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1500/bus systemd-run --user -q"
    assert python(host, judge, f"{run} --scope -p Delegate=yes") == "None None"
    assert python(host, judge, f"{run} --pipe -u a").startswith("systemd has not delegated a.serv")
    host.write("/run/systemd/system/user@.service.d/a.conf", "[Service]\nDelegate=\nDelegate=pids")
    host.sh("systemctl daemon-reload; systemctl stop user@1500; systemctl start user@1500")
    answer = python(host, judge, f"{run} --scope -p Delegate=yes")
    assert "was not given cpu" in answer and "user@.service" in answer
    in_root_cgroup = "echo $$ > /sys/fs/cgroup/cgroup.procs;"
    assert python(host, judge, in_root_cgroup).startswith("/sys/fs/cgroup belongs to systemd")


DETECT = """
import os, subprocess
from pathlib import Path
from sandbox.boxes.disk.project_quota import ProjectQuotas
quotas = ProjectQuotas.detect(Path("/fs"))
"""
USE_QUOTAS = """
def new(name):
    os.mkdir(f"/fs/{name}")
    os.chown(f"/fs/{name}", 65534, 65534)
    return ProjectQuotas.detect(Path("/fs")).assign(Path("/fs", name), 2 << 20, 50)

def works(name, script):
    return subprocess.run(script, shell=True, cwd=f"/fs/{name}", user=65534).returncode == 0

first, second = new("a"), new("b")
assert first != second
assert not works("a", "mkdir deep; head -c 3M /dev/zero > deep/big")
assert 1 << 20 < os.stat("/fs/a/deep/big").st_size <= 2 << 20
assert works("b", "head -c 1M /dev/zero > big && touch $(seq 40)")
assert not works("b", "touch $(seq 60)")
subprocess.run("rm -r /fs/a; sync; sleep 1", shell=True)
assert new("c") == first and works("c", "head -c 1M /dev/zero > big")

from concurrent.futures import ThreadPoolExecutor
assert len({first, second, *ThreadPoolExecutor(8).map(new, map(str, range(40)))}) == 42
"""


@pytest.mark.parametrize("kind", QUOTAS)
def test_project_quotas_limit_each_directory(host, kind):
    with filesystem(host, kind):
        python(host, DETECT + USE_QUOTAS)
        assert python(host, f"{DETECT}print(quotas)", "setpriv --reuid=65534") == "None"
    with filesystem(host, kind, options="rw"):
        assert python(host, f"{DETECT}print(quotas)") == "None"


def assert_the_kernel_keeps_disk_mb(gateway):
    with gateway.connect() as client, gateway.connect() as neighbour:
        result = client.bash("head -c 15M /dev/zero > a; head -c 15M /dev/zero > /tmp/b")
        assert result["limit"] == "disk", result
        assert int(client.sh("cat a /tmp/b | wc -c")) <= 20 * 2**20
        neighbour.sh("head -c 15M /dev/zero > a")
        client.sh("rm a /tmp/b; sleep 1; head -c 15M /dev/zero > c")


def test_boxes_get_a_project_quota(host):
    with (
        filesystem(host, "xfs") as folder,
        service(host, "User=root", storage={"path": folder}) as gateway,
    ):
        assert "by project quota" in host.sh("cat /run/towline.log")
        assert_the_kernel_keeps_disk_mb(gateway)


def test_docker_boxes_get_the_engines_quota(host):
    with filesystem(host, "xfs") as folder:
        host.write("/etc/docker/daemon.json", json.dumps({"data-root": folder, "bridge": "none"}))
        host.copy(tarball(), "/rootfs.tar")
        host.sh(f"systemctl start docker; docker import /rootfs.tar {IMAGE}")
        box = {"provider": "docker", "providers": {"docker": {"image": IMAGE}}}
        with service(host, "SupplementaryGroups=docker", box=box) as gateway:
            assert_the_kernel_keeps_disk_mb(gateway)
        host.sh("systemctl stop docker.socket docker")
