"""What a worker can't do, tried on the test's own gateway, files and servers."""

import os
import socket
import sys

import pytest

from tests.harness import ROOT, TOKEN, run_gateway, towline, towline_command
from tests.rigs import needs
from tests.sandbox.workers import jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are confined on Linux")


def own_modules_first(directory):
    return {"PYTHONPATH": f"{directory}{os.pathsep}{ROOT}"}


@pytest.fixture(scope="module", params=["as it is", "as an ordinary user", "with no libseccomp"])
def gateway(request, config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("confined")
    command = towline_command()
    if request.param == "as an ordinary user":
        needs.root("become another user")
        unshare = needs.program("unshare", "util-linux")
        command = [unshare, "--map-user=1000", "--map-group=1000", *command]
    elif request.param == "with no libseccomp":
        if jobs.LIBC.syscall(444, None, 0, 1) < 6:
            pytest.skip("Landlock holds signals back from Linux 6.12")
        (directory / "pyseccomp.py").write_text("raise RuntimeError('Unable to find libseccomp')")
    with run_gateway(
        directory, config, command=command, env=own_modules_first(directory)
    ) as running:
        yield running


def refused(client, name, argument=None):
    return list(client.call("job", name=name, argument=argument)) == ["refused"]


def test_it_reads_no_configuration_token_or_environment(gateway, client):
    environ = f"/proc/{gateway.process.pid}/environ"
    assert TOKEN in jobs.read(environ)
    assert refused(client, "read", environ)
    assert refused(client, "read", str(gateway.directory / "config.json"))
    variables = client.call("job", name="environment")["result"]
    assert TOKEN not in variables and "XDG_DATA_HOME" not in variables


def test_it_changes_no_file(client, tmp_path):
    (old := tmp_path / "old").write_text("old")
    assert refused(client, "write", str(tmp_path / "new"))
    assert refused(client, "write", str(old))
    assert refused(client, "delete", str(old))
    assert (os.listdir(tmp_path), old.read_text()) == (["old"], "old")


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_it_reaches_no_server(client, family, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "socket")
    where = path if family == socket.AF_UNIX else ("127.0.0.1", 0)
    with socket.create_server(where, family=family) as server:
        address = path if family == socket.AF_UNIX else server.getsockname()[1]
        assert refused(client, "connect", address)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        jobs.connect(address)  # as anything else can


@pytest.mark.parametrize("name", ["signal", "trace"])
def test_it_leaves_the_gateway_alone(gateway, client, name):
    assert refused(client, name, gateway.process.pid)


def test_it_keeps_its_memory_limit(client):
    assert refused(client, "lift_limit")


def test_it_holds_no_descriptor_but_its_own_socket(client):
    needs.root("look into a process that is not dumpable")
    pid = client.call("job", name="pid")["result"]
    held = [os.readlink(f"/proc/{pid}/fd/{fd}") for fd in sorted(os.listdir(f"/proc/{pid}/fd"))]
    assert [each.partition(":")[0] for each in held] == ["/dev/null"] * 3 + ["socket"]


def test_seccomp_is_in_force_where_there_is_libseccomp(gateway, client):
    pid = client.call("job", name="pid")["result"]
    filters = [
        next(line for line in jobs.read(f"/proc/{each}/status").splitlines() if "_filters" in line)
        for each in (pid, gateway.process.pid)
    ]
    if (gateway.directory / "pyseccomp.py").exists():
        assert filters[0] == filters[1]
    else:
        assert filters[0] != filters[1] and refused(client, "fork")


def test_doctor_says_what_holds(gateway):
    report = towline(gateway.directory, "doctor", env=own_modules_first(gateway.directory)).stdout
    if (gateway.directory / "pyseccomp.py").exists():
        assert "warn  workers    partly confined" in report and "install libseccomp2" in report
    else:
        assert "ok    workers    confined by seccomp" in report
