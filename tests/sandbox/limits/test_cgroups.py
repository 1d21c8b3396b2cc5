import os
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandbox.boxes.linux.cgroup_mounts import parse_cgroups
from tests.harness import alive, run_gateway, towline_command, wait_for
from tests.sandbox.limits.hosts import cgroups_of, cgroups_of_boxes, require_cgroups, with_cgroups

CONFIG = {"box": {"provider": "bubblewrap", "spares": 0}, "resources": {"bash": {}}}
# A plugin that makes cgroups as slowly as a host does when hundreds of boxes end at once.
BUSY_KERNEL = """
import time
from sandbox.boxes.linux.cgroups import CgroupTree
add = CgroupTree.add
CgroupTree.add = lambda *arguments: time.sleep(0.05) or add(*arguments)
"""
V2 = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
HYBRID = """\
31 25 0:27 / /sys/fs/cgroup/unified rw shared:5 - cgroup2 cgroup2 rw
32 25 0:28 / /sys/fs/cgroup/cpuset rw shared:6 - cgroup cgroup rw,cpuset
33 25 0:29 / /sys/fs/cgroup/cpu,cpuacct rw shared:7 - cgroup cgroup rw,cpu,cpuacct
34 25 0:30 /docker/a\\040b /sys/fs/cgroup/memory ro master:8 - cgroup cgroup rw,memory"""


@pytest.mark.parametrize(
    ("memberships", "mountinfo", "expected"),
    [
        ("0::/a.slice/b:c.scope", V2, [("a.slice/b:c.scope", 2, "cpu memory pids")]),
        ("0::/../elsewhere", V2, []),
        ("0::/", "24 1 8:1 / / rw - ext4 /dev/sda1 rw", []),
        ("", "", []),
        (
            "4:memory:/docker/a b/c\n3:cpu,cpuacct:/d\n2:cpuset:/\n1:name=systemd:/\n0::/e",
            HYBRID,
            [("memory/c", 1, "memory"), ("cpu,cpuacct/d", 1, "cpu"), ("unified/e", 2, "pids")],
        ),
    ],
)
def test_own_cgroups_are_found_where_they_are_mounted(memberships, mountinfo, expected):
    assert [
        (own.directory, own.version, " ".join(sorted(own.controllers)))
        for own in parse_cgroups(memberships, mountinfo)
    ] == [(Path("/sys/fs/cgroup", path), *rest) for path, *rest in expected]


def serve(directory, **config):
    return run_gateway(directory, CONFIG | config, command=with_cgroups(towline_command()))


def existing(directories):
    return {directory for directory in directories if directory.exists()}


def test_cgroups_are_below_the_gateways_and_go_with_their_box_and_gateway(tmp_path):
    with serve(tmp_path) as gateway:
        require_cgroups(gateway)
        with gateway.connect() as client:
            client.sh("setsid sleep 100 &")
            wait_for(lambda: len({box.name for box in cgroups_of_boxes(gateway)}) == 1)
            boxes = cgroups_of_boxes(gateway)
        ours = [
            str(own.directory).removesuffix("/towline-gateway")
            for own in cgroups_of(gateway.process.pid)
        ]
        assert all(any(map(box.is_relative_to, ours)) for box in boxes)
        wait_for(lambda: not existing(boxes))
    assert not existing(box.parent for box in boxes)


def test_boxes_that_go_together_leave_one_cgroup_for_the_next(tmp_path):
    (tmp_path / "busy_kernel.py").write_text(BUSY_KERNEL)
    with serve(tmp_path, plugins=["busy_kernel"]) as gateway, ExitStack() as sessions:
        require_cgroups(gateway)
        clients = [sessions.enter_context(gateway.connect()) for _ in range(4)]
        for client in clients:
            client.sh("true")
        tree = cgroups_of_boxes(gateway).pop().parent
        for client in clients:
            client.socket.socket.shutdown(socket.SHUT_RDWR)
        wait_for(lambda: gateway.log.count("Session closed") == len(clients) + 1)
        assert len(list(tree.glob("box-*"))) <= 1


def test_the_next_start_sweeps_up_after_a_killed_gateway_and_spares_a_live_one(tmp_path):
    with serve(tmp_path / "live") as live:
        require_cgroups(live)
        with serve(tmp_path / "killed") as killed, killed.connect() as client:
            client.sh("sleep 100 &")
            boxes, processes = cgroups_of_boxes(killed), killed.descendants()
            killed.process.kill()
            wait_for(lambda: not alive(processes))
        assert boxes
        with serve(tmp_path / "next"):
            # Another test's gateway may have got there first, and be at it still.
            wait_for(lambda: not existing(box.parent for box in boxes))
        require_cgroups(live)


def test_a_box_gets_no_more_cpu_by_running_more_processes(tmp_path):
    core = min(os.sched_getaffinity(0))
    spin = f"taskset -c {core} setsid bash -c 'while ((SECONDS < 60)); do :; done' NAME &"
    with (
        serve(tmp_path) as gateway,
        gateway.connect() as greedy,
        gateway.connect() as modest,
    ):
        require_cgroups(gateway)
        greedy.sh(spin.replace("NAME", "greedy") * 8)
        modest.sh(spin.replace("NAME", "modest"))

        def seconds(name):
            spinners = gateway.find(lambda p: p.cmdline()[-1:] == [name])
            return sum(sum(p.cpu_times()[:2]) for p in spinners)

        start = seconds("greedy"), seconds("modest")
        wait_for(lambda: seconds("modest") - start[1] > 0.4)
        assert seconds("greedy") - start[0] < 3 * (seconds("modest") - start[1])
