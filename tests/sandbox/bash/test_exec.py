"""`bash:exec`, on the wire and through the Python client."""

import base64
import hashlib
import random

import pytest

from gateway.client import InvalidParams, NotPermitted, connect_sync
from tests.harness import wait_for


@pytest.fixture
def session(gateway):
    with connect_sync(gateway.url, gateway.token) as opened:
        yield opened


def count(session, pattern):
    return int(session.exec(["pgrep", "-fc", pattern]).stdout)


def test_arguments_reach_the_program_as_they_are(client):
    words = ["$HOME", "a b", "", "'\"; exit 3", "é\n"]
    result = client.call("bash:exec", argv=["printf", "[%s]", *words])
    assert result == {
        "stdout": "".join(f"[{word}]" for word in words),
        "stderr": "",
        "exit_code": 0,
        "timed_out": False,
        "truncated": False,
        "limit": None,
    }


def test_nothing_of_the_shell_shows(client):
    client.sh("cd /tmp; export A=1 PATH=/nowhere; umask 777; pwd() { :; }; export -f pwd")
    script = 'pwd; echo "${A-unset} $B"; umask'
    result = client.call("bash:exec", argv=["bash", "-c", script], env={"B": "2"})
    assert result["stdout"] == "/workspace\nunset 2\n0022\n"


def test_cwd_and_path_decide_which_program_runs(session):
    session.exec("mkdir d; printf '#!/bin/sh\\npwd' > d/mine; chmod +x d/mine")
    assert session.exec(["./mine"], cwd="d").stdout == b"/workspace/d\n"
    assert session.exec(["mine"], env={"PATH": "/workspace/d"}).stdout == b"/workspace\n"


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [("absent", 127, b"No such file"), ("/etc/passwd", 126, b"Permission denied")],
)
def test_a_program_that_cannot_start_ends_as_in_a_shell(session, program, code, cause):
    done = session.exec([program])
    assert (done.exit_code, done.stdout) == (code, b"")
    assert program.encode() in done.stderr
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"cwd": "absent"}, InvalidParams, "No such file or directory: /workspace/absent"),
        ({"user": "nemo"}, InvalidParams, "no user named 'nemo'"),
        ({"user": "0"}, NotPermitted, "can't act as the user '0'"),
        ({"env": {"A=B": ""}}, InvalidParams, "env"),
    ],
)
def test_a_mistake_is_named(session, options, error, cause):
    with pytest.raises(error, match=cause):
        session.exec(["true"], **options)
    assert session.exec(["id", "-un"], user="agent").stdout == b"agent\n"


def test_bytes_pass_as_base64(client):
    data = base64.b64encode(bytes(range(256))).decode()
    assert client.call("bash:exec", argv=["cat"], stdin=data, encoding="base64")["stdout"] == data
    assert "base64" in client.error("bash:exec", argv=["cat"], stdin="?", encoding="base64").message


def test_fifty_megabytes_pass_both_ways_at_once(session):
    data = random.Random(1).randbytes(50_000_000)
    done = session.exec(["cat"], stdin=data)
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(data).digest()
    assert not done.truncated


@pytest.mark.parametrize("script", ["head -c 3", "exec <&-; printf abc", "sleep 0.2; printf abc"])
def test_a_program_need_not_read_all_of_its_input(session, script):
    assert session.exec(script, stdin=b"abc" * 2_000_000).stdout == b"abc"


def test_input_keeps_its_order_while_the_box_starts(client):
    call = client.start("bash:exec", argv=["cat"], stdin="0", more_stdin=True)
    feeds = [client.start("bash:feed", call=call, data=str(n), eof=n == 9) for n in range(1, 10)]
    assert client.finish(call)["stdout"] == "0123456789"
    assert [client.finish(feed) for feed in feeds] == [{"open": True}] * 9
    assert client.call("bash:feed", call=call, data="late") == {"open": False}


def test_another_socket_cannot_feed_a_call(gateway, client):
    call = client.start("bash:exec", argv=["cat"], more_stdin=True)
    with gateway.connect(f"session={client.call('session:info')['id']}") as guest:
        assert guest.call("bash:feed", call=call, data="theirs") == {"open": False}
    client.call("bash:feed", call=call, data="ours", eof=True)
    assert client.finish(call)["stdout"] == "ours"


def test_output_past_a_limit_is_dropped_and_the_program_runs_on(client, session):
    script = "head -c 3000000 /dev/zero; echo end >&2; exit 3"
    done = session.exec(script, max_output=10)
    assert (done.stdout, done.stderr, done.exit_code) == (bytes(10), b"end\n", 3)
    assert done.truncated
    result = client.call("bash:exec", argv=["bash", "-c", script])
    assert (result["truncated"], result["stderr"], result["exit_code"]) == (True, "end\n", 3)
    assert len(result["stdout"]) > 100_000


def test_a_timeout_kills_the_whole_tree_and_keeps_the_output(session):
    script = "trap '' TERM; echo began; sleep 901 & (sleep 902 &); setsid sleep 903; true"
    done = session.exec(script, timeout=1)
    assert (done.stdout, done.exit_code, done.timed_out) == (b"began\n", 124, True)
    wait_for(lambda: count(session, "^sleep 90") == 0)


def test_a_cancel_kills_it(session):
    with session.stream("bash:exec", argv=["sh", "-c", "echo; sleep 904"], stream=True) as call:
        call.next_event()
    wait_for(lambda: count(session, "^sleep 904") == 0)


def test_what_it_leaves_in_the_background_lives_on_and_may_print(session):
    script = "(until [ -e go ]; do sleep 0.02; done; seq 100000 && touch printed) & echo left"
    assert session.exec(script, timeout=60).stdout == b"left\n"
    session.exec(["touch", "go"])
    wait_for(lambda: session.exec(["test", "-e", "printed"]).exit_code == 0)


def test_a_signal_shows_in_the_exit_code(session):
    assert session.exec("kill -9 $$").exit_code == 137
