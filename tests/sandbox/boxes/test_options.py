"""What a session may choose about its box, and what its operator and its ticket let it."""

import pytest
from websockets import InvalidStatus

from gateway.client import NotPermitted, connect_sync
from schemas import errors
from tests.harness import run_gateway, towline, wait_for


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    data.chmod(0o755)
    (data / "set.csv").write_text("a,b\n")
    box = {
        "spares": 1,
        "env": {"SITE": "operator's", "MODE": "operator's"},
        "limits": {"memory_mb": 512},
        "mounts": [{"source": str(data), "target": "/data", "name": "data"}],
    }
    return {"box": box, "resources": {"bash": {}, "file": {}, "code": {}}}


def open_box(client, **options):
    return client.call("session:open", resource="box", options=options)


def refusal(client, **options):
    return client.error("session:open", resource="box", options=options)


@pytest.mark.parametrize("more", [{}, {"user": "agent"}], ids=["a spare", "a new box"])
def test_every_tool_follows_cwd_and_env(client, more):
    open_box(client, cwd="/testbed", env={"MODE": "mine"}, **more)
    assert client.sh('pwd; echo "$SITE $MODE"') == "/testbed\noperator's mine\n"
    assert client.call("file:write", path="m.py", content="X = 7")["path"] == "/testbed/m.py"
    assert client.call("file:search", pattern="X")["matches"][0]["path"] == "m.py"
    cell = client.call("code:run", code="import m, os; print(m.X, os.environ['MODE'])")
    assert cell["stdout"] == "7 mine\n"
    job = client.call("bash:start", command="pwd")["job"]
    assert client.call("bash:read", job=job, pattern="\n")["stdout"] == "/testbed\n"


def test_cwd_and_env_need_no_new_box_and_reach_no_other(gateway):
    spare = wait_for(lambda: gateway.boxed("bash"))[0].parent()
    with gateway.connect() as first, gateway.connect() as second:
        open_box(first, cwd="task", env={"SECRET": "1"})
        assert first.sh("pwd; sleep 905 &") == "/workspace/task\n"
        assert spare in wait_for(lambda: gateway.boxed("sleep"))[0].parents()
        assert second.sh('pwd; echo "${SECRET-unset}"') == "/workspace\nunset\n"


def test_a_reset_keeps_what_the_url_chose(gateway):
    with gateway.connect("cwd=/testbed") as client:
        assert "another `cwd`" in refusal(client, cwd="/other").message
        open_box(client, env={"A": "1"})
        open_box(client, cwd="/testbed")
        assert "session:reset" in refusal(client, env={"A": "2"}).message
        assert client.sh('echo "$PWD $A"') == "/testbed 1\n"
        client.call("session:reset")
        assert client.sh('echo "$PWD ${A-unset}"') == "/testbed unset\n"


def test_the_client_keeps_all_of_its_options_through_a_reset(gateway):
    options = {"cwd": "/testbed", "env": {"A": "1"}, "mounts": ["data"]}
    with connect_sync(gateway.url, gateway.token, **options) as session:
        for _ in range(2):
            assert session.exec('echo "$PWD $A" /data/*').stdout == b"/testbed 1 /data/set.csv\n"
            session.call("session:reset")
    with pytest.raises(NotPermitted, match="512 at most"):
        connect_sync(gateway.url, gateway.token, limits={"memory_mb": 513})


def test_the_command_line_takes_them(gateway, tmp_path):
    flags = ["--url", gateway.url, "--cwd", "/testbed", "--env", "A=b=c", "--mount", "data"]
    done = towline(tmp_path, "call", "bash:run", 'command=echo "$PWD $A" /data/*', *flags)
    assert done.stdout.startswith("/testbed b=c /data/set.csv\n")


def test_a_named_mount_is_only_for_those_who_ask(client):
    assert client.bash("ls /data")["exit_code"]


def test_lower_limits_hold_for_that_box_alone(gateway):
    allocate = "python3 -c 'bytearray(150 << 20)'"
    with gateway.connect() as small, gateway.connect() as usual:
        open_box(small, limits={"memory_mb": 100, "disk_mb": 5, "processes": 20})
        assert small.bash(allocate)["limit"] == "memory"
        assert small.bash("head -c 9000000 /dev/zero > big")["limit"] == "disk"
        threads = "import threading as t; [t.Timer(1, int).start() for _ in range(30)]"
        assert small.bash(f"rm big; python3 -c '{threads}'")["limit"] == "processes"
        usual.sh(f"{allocate} && head -c 9000000 /dev/zero > big")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"limits": {"memory_mb": 513}}, errors.NotPermitted, "512 at most (box.limits.memory_mb)"),
        ({"limits": {"memory": 64}}, errors.InvalidParams, "unknown field `memory`"),
        ({"mounts": ["/etc"]}, errors.NotPermitted, "nothing named '/etc'. It has: data"),
        ({"user": "0"}, errors.NotPermitted, "can't act as the user '0'"),
        ({"user": "nemo"}, errors.InvalidParams, "no user named 'nemo'"),
        ({"cwd": "/usr/task"}, errors.ToolError, "/usr/task"),
        ({"cwd": "a\0"}, errors.InvalidParams, "cwd"),
        ({"colour": "red"}, errors.InvalidParams, "Unknown option 'colour'"),
    ],
)
def test_a_refusal_names_its_cause_and_the_session_may_choose_again(client, options, error, cause):
    refused = refusal(client, **options)
    assert cause in refused.message
    assert error is errors.ToolError or refused.code == error.code
    if error is not errors.InvalidParams:  # nothing runs in a box that lacks what was asked for
        assert cause in client.error("bash:run", command="true").message
    open_box(client, cwd="/testbed")
    assert client.sh("pwd") == "/testbed\n"


def test_a_write_that_the_shells_directory_would_have_put_elsewhere_says_so(client):
    assert "note" not in client.call("file:write", path="project/a", content="")
    client.sh("cd project")
    stray = client.call("file:write", path="src/new.py", content="")
    assert stray["note"] == "The path starts at /workspace, not at the shell's /workspace/project."
    for path in "project/src/new.py", "/workspace/b", "~/c":
        assert "note" not in client.call("file:write", path=path, content="")


def test_an_option_that_the_provider_lacks_is_refused_by_name(tmp_path):
    config = {"box": {"provider": "none"}, "resources": {"bash": {}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        assert "no option `limits`" in refusal(client, limits={"memory_mb": 100}).message
        open_box(client, cwd="task", env={"A": "1"})
        assert client.sh("echo $A $PWD").endswith("/workspace/task\n")


def test_a_ticket_can_fix_the_box(gateway, client):
    box = {"cwd": "/testbed", "mounts": ["data"], "network": {"mode": "none"}}
    malformed = client.error("ticket:create", box={"network": {"allow": ["a b"]}})
    assert malformed.code == errors.InvalidParams.code
    ticket = client.call("ticket:create", box=box)["ticket"]
    with pytest.raises(InvalidStatus, match="403"):
        gateway.connect("user=agent", token=ticket)
    with gateway.connect(token=ticket) as visitor:
        assert refusal(visitor, env={"A": "1"}).code == errors.NotPermitted.code
        visitor.call("session:reset")
        assert visitor.sh("echo $PWD /data/*") == "/testbed /data/set.csv\n"
        assert visitor.error("session:network", mode="public").code == errors.NotPermitted.code


def test_a_ticket_has_only_the_mounts_that_it_was_given(gateway, client):
    with gateway.connect(token=client.call("ticket:create")["ticket"]) as visitor:
        assert refusal(visitor, mounts=["data"]).code == errors.NotPermitted.code
        open_box(visitor, cwd="/testbed")


def test_a_checkpoint_gives_a_ticket_no_mount(gateway, client):
    open_box(client, mounts=["data"])
    saved = client.call("session:checkpoint")["checkpoint"]
    for box, seen in ({}, ""), ({"box": {"mounts": ["data"]}}, "a,b\n"):
        ticket = client.call("ticket:create", inherit_owner=True, **box)["ticket"]
        with gateway.connect(token=ticket) as visitor:
            visitor.call("session:restore", checkpoint=saved)
            assert visitor.bash("cat /data/set.csv")["stdout"] == seen
    ticket = client.call("ticket:create", inherit_owner=True)["ticket"]
    with gateway.connect(f"checkpoint={saved}", token=ticket) as visitor:
        assert visitor.bash("cat /data/set.csv")["stdout"] == ""
