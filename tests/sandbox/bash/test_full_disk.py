"""A full disk puts a small RLIMIT_FSIZE on the box, which the shell's own files must not meet."""

import pytest

LIMIT = "prlimit --fsize=65536: --pid $$ && prlimit --fsize=65536: --pid $PPID"


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}}}


@pytest.fixture
def client(client):
    client.sh(f"V=kept; export B=$(seq 16000) Z=last; {LIMIT}")
    return client


def test_a_shell_with_large_exports_lives_on_and_stays_limited(client):
    result = client.bash("echo $V; ulimit -S -f")
    assert (result["stdout"], result["restarted"]) == ("kept\n64\n", False)


@pytest.mark.parametrize("ending", ["exit", "f() { exit; }; f", "exec true", "echo $(sleep 9)"])
def test_its_whole_state_outlives_it(client, ending):
    assert client.bash(ending, timeout=1)["restarted"]
    assert client.sh("echo $V ${#B} $Z") == "kept 84893 last\n"


def test_its_exports_outlive_a_kill_and_reach_a_job(client):
    job = client.call("bash:start", command="echo ${#B} $Z")["job"]
    assert client.call("bash:read", job=job, timeout=30)["stdout"] == "84893 last\n"
    client.sh("true")
    client.bash("kill -9 $$")
    assert client.sh("echo ${#B} $Z") == "84893 last\n"


def test_a_large_command_and_its_stdin_arrive_whole(client):
    assert client.sh(f": {'x' * 100_000}; wc -c", stdin="y" * 100_000) == "100000\n"
