"""Hosts with and without cgroups."""

from pathlib import Path

import pytest

from sandbox.boxes.providers.cgroup_mounts import own_cgroups


def without_cgroups(command):
    """Run a command in a mount namespace of its own, in which the cgroups are covered up."""
    script = 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", *command]


def require_cgroups(gateway):
    with gateway.connect() as client:
        if client.sh("ulimit -d") != "unlimited\n":
            pytest.skip("this host gives the tests no cgroups; the rlimits are tested instead")


def cgroups_of(pid):
    memberships = Path(f"/proc/{pid}/cgroup").read_text()
    return own_cgroups(memberships, Path("/proc/self/mountinfo").read_text())


def cgroups_of_boxes(gateway):
    directories = {own.directory for p in gateway.descendants() for own in cgroups_of(p.pid)}
    return {directory for directory in directories if "/box-" in str(directory)}
