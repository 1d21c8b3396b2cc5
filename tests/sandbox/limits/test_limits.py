"""Every hog, flood and filler here stops by itself at a few times a small limit."""

import os
import subprocess

import pytest

from tests.harness import run_gateway, towline_command, towline_environment, wait_for
from tests.rigs import needs
from tests.sandbox.limits.hosts import require_cgroups, until_fewer, with_cgroups, without_cgroups

LIMITS = {"memory_mb": 256, "disk_mb": 32, "processes": 64, "cpu_weight": 50}
CONFIG = {
    "box": {"provider": "bubblewrap", "limits": LIMITS},
    "resources": {"bash": {}, "file": {}, "code": {}},
}

HOG = """python3 -c 'kept = [b"x" * 2**24 for _ in range(40)]'"""
FLOOD = """python3 -c '
import os
for _ in range(200):
    print(os.posix_spawn("/bin/sleep", ["sleep", "100"], {}))
'"""


@pytest.fixture(scope="module", params=["cgroups", "rlimits"])
def means(request):
    return request.param


@pytest.fixture(scope="module")
def command(means):
    if means == "cgroups":
        return with_cgroups(towline_command())
    # Others than root have none to begin with.
    return without_cgroups(towline_command()) if os.geteuid() == 0 else towline_command()


@pytest.fixture(scope="module")
def gateway(means, command, tmp_path_factory):
    with run_gateway(tmp_path_factory.mktemp("gateway"), CONFIG, command=command) as running:
        if means == "cgroups":
            require_cgroups(running)
        yield running


@pytest.fixture
def neighbour(gateway):
    with gateway.connect() as connected:
        connected.sh("echo kept > file; sleep 100 &")
        yield connected
        result = connected.bash("cat file; kill -0 $! && false")
        assert (result["stdout"], result["stderr"], result["limit"]) == ("kept\n", "", None)


def run_beside(neighbour, client, command):
    """Run a command while the neighbour's shell is asked again and again."""
    call = client.start("bash:run", command=command)

    def has_ended():
        assert neighbour.sh("echo hi") == "hi\n"
        try:
            return client.finish(call, timeout=0)
        except TimeoutError:
            return None

    return wait_for(has_ended)


def test_an_ordinary_failure_names_no_limit(client):
    for command in ("echo hi", "false", "ls missing", "sh -c 'kill -9 $$'"):
        assert client.bash(command)["limit"] is None


def test_a_memory_hog_is_stopped(client, neighbour):
    client.sh("V=kept")
    result = run_beside(neighbour, client, HOG)
    assert (result["exit_code"] != 0, result["limit"]) == (True, "memory")
    assert client.bash(f"{HOG}; echo carrying on")["limit"] == "memory"
    assert client.bash("false")["limit"] is None
    assert client.sh("echo $V") == "kept\n"


def test_code_that_hogs_is_stopped(client):
    hog = 'len([b"x" * 2**24 for _ in range(40)])'
    assert client.call("code:run", code=hog)["limit"] == "memory"
    result = client.call("code:run", code="6 * 7")
    assert (result["value"], result["limit"]) == ("42", None)


def test_processes_that_hog_together_are_stopped(client, neighbour):
    hog = """python3 -c 'import time; kept = b"x" * 100 * 2**20; time.sleep(100)'"""
    command = f"for _ in 1 2 3 4; do {hog} & done; {until_fewer(4)}"
    assert run_beside(neighbour, client, command)["limit"] == "memory"


def test_a_shell_that_hogs_is_replaced(client):
    result = client.bash("x=x; for _ in {1..29}; do x=$x$x; done")
    assert (result["restarted"], result["limit"]) == (True, "memory")
    assert client.sh("echo hi") == "hi\n"


def test_a_process_flood_is_stopped(client, neighbour):
    result = run_beside(neighbour, client, FLOOD)
    assert result["limit"] == "processes"
    assert 50 < int(client.sh("set -- /proc/[0-9]*; echo $#")) <= 64
    assert neighbour.sh("/bin/echo hi") == "hi\n"

    client.sh(f"kill {' '.join(result['stdout'].split())}")
    assert client.sh("/bin/echo hi") == "hi\n"


def test_a_call_that_finds_no_room_for_a_process_names_the_limit(client):
    client.bash(FLOOD)
    client.sh("true", shell="takes the place that the flood's parent left")
    for failure in (client.error("bash:run", command="", shell="new"), client.error("file:list")):
        assert (failure.code, "box.limits.processes" in failure.message) == (-32004, True)
    client.call("file:write", path="a", content="needs no process")
    assert client.bash("false")["limit"] is None
    client.call("session:reset")
    assert client.sh("/bin/echo hi") == "hi\n"


def test_a_search_that_outgrows_memory_names_the_limit(client):
    client.sh("seq 5000 > a; (ulimit -f unlimited; truncate -s 600M a)")
    failure = client.error("file:search", pattern="needle")
    assert (failure.code, "box.limits.memory_mb" in failure.message) == (-32004, True)
    assert client.sh("echo hi") == "hi\n"


def test_a_box_cannot_raise_its_limits(client):
    client.bash("ulimit -d unlimited; ulimit -u 1000")
    assert client.bash(HOG)["limit"] == "memory"
    assert client.bash(FLOOD)["limit"] == "processes"


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    config = CONFIG | {"box": {"provider": "bubblewrap", "limits": {"memory_mb": 64}}}
    command = with_cgroups(towline_command())
    with run_gateway(tmp_path_factory.mktemp("cramped"), config, command=command) as running:
        require_cgroups(running)
        yield running


def test_files_take_no_memory_and_shared_memory_leaves_room_for_processes(cramped):
    with cramped.connect() as client:
        client.sh("head -c 200M /dev/zero > fill")
        assert client.bash("head -c 200M /dev/zero > /dev/shm/fill")["limit"] == "disk"
        assert client.bash(HOG)["limit"] == "memory"
        assert client.sh("python3 -c 'print(1)'; wc -c < fill") == f"1\n{200 * 2**20}\n"


def test_empty_files_fill_shared_memory_before_they_fill_memory(cramped):
    with cramped.connect() as client:
        wait_for(lambda: int(client.sh("stat -fc %c /dev/shm")) < 10_000)
        result = client.bash("cd /dev/shm; seq -f %0200g 100000 | xargs touch 2>&1 | tail -1")
        assert "No space left" in result["stdout"]
        assert client.sh("find -type f -delete; touch a; python3 -c 'print(1)'") == "1\n"


def test_the_supervisor_outlives_hogs_that_are_each_smaller_than_it(cramped):
    with cramped.connect() as client:
        client.sh("echo kept > a; mkfifo unread; exec 9<> unread")
        hogs = "for _ in {1..40}; do dd if=/dev/zero bs=2M count=1 >&9 & done"
        assert client.bash(f"{hogs}; wait -n", timeout=50)["limit"] == "memory"
        assert client.call("file:read", path="a")["content"] == "kept\n"


@pytest.mark.parametrize(
    ("program", "package", "source"),
    [
        ("node", "nodejs", "node -p 'new WebAssembly.Memory({initial: 1}) && 6 * 7'"),
        ("java", "default-jre-headless", "java -version && echo 42"),
        (
            "python3",
            "python3-numpy",
            "python3 -c 'import numpy; print(int((numpy.eye(42) @ numpy.eye(42)).sum()))'",
        ),
    ],
)
def test_the_default_limits_suit_runtimes_that_reserve_much(roomy, program, package, source):
    needs.program(program, package)
    with roomy.connect() as client:
        assert client.sh(source) == "42\n"


@pytest.fixture(scope="module")
def roomy(command, tmp_path_factory):
    config = {"resources": {"bash": {}}}
    with run_gateway(tmp_path_factory.mktemp("roomy"), config, command=command) as running:
        yield running


def test_doctor_says_which_limits_apply(gateway, means, command):

    report = subprocess.run(
        [*command, "doctor"],
        cwd=gateway.directory,
        env=towline_environment(gateway.directory),
        capture_output=True,
        text=True,
    ).stdout
    assert "disk: 32 MB, by periodic checks" in report
    if means == "cgroups":
        for fact in ("memory: 256 MB", "processes: 64", "CPU share: weight 50"):
            assert f"{fact}, by cgroup v" in report
    elif os.geteuid() == 0:
        assert "memory: 256 MB, by rlimit and periodic checks" in report
        assert "CPU share: not limited" in report
        assert "Delegate=yes" in report
