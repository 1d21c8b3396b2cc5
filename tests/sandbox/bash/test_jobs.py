import subprocess
import time

import psutil
import pytest

from sandbox.in_box import proctable
from tests.harness import wait_for


def start(client, command, **params):
    return client.call("bash:start", command=command, **params)["job"]


def to_the_end(client, job):
    result = client.call("bash:read", job=job, timeout=60)
    assert not result["running"]
    return result


def expect(client, job, pattern):
    result = client.call("bash:read", job=job, pattern=pattern, timeout=60)
    assert result["matched"], result
    return result["stdout"]


def is_running(client, pid):
    return client.bash(f"grep -q '^State:.[^Z]' /proc/{pid.strip()}/status")["exit_code"] == 0


def test_output_is_read_once_and_the_exit_code_stays(client):
    job = start(client, r"printf 'a\xffé\r\n'; echo b >&2; exit 3")
    result = to_the_end(client, job)
    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("a�é\r\n", "b\n", 3)
    assert not (result["dropped"] or result["truncated"] or result["timed_out"])
    again = client.call("bash:read", job=job)
    assert (again["stdout"], again["exit_code"]) == ("", 3)


def test_a_job_starts_where_the_main_shell_is(client):
    for turn in range(20):
        client.sh(f"mkdir 'd {turn}'; cd 'd {turn}'; export V=$'it\\'s\\n{turn}'; L=1; unset PAGER")
        job = start(client, 'echo "${PWD##*/}|$V|$L|$PAGER"')
        assert to_the_end(client, job)["stdout"] == f"d {turn}|it's\n{turn}||\n"


def test_a_job_has_exported_functions_and_the_directory_as_it_was_spelt(client):
    client.sh("mkdir real; ln -s real link; cd link; f() { echo F; }; export -f f")
    assert to_the_end(client, start(client, "f; basename $(pwd)"))["stdout"] == "F\nlink\n"


def test_a_busy_main_shell_still_lends_its_state(client):
    client.sh("mkdir sub; cd sub; export V=1")
    busy = client.start("bash:run", command="echo began; sleep 999")
    client.next_event(busy)
    assert to_the_end(client, start(client, "echo ${PWD##*/} $V"))["stdout"] == "sub 1\n"


def test_a_job_does_not_run_elsewhere_when_the_directory_has_gone(client):
    client.sh("mkdir gone; cd gone; rmdir ../gone")
    assert "/gone" in client.error("bash:start", command="touch x").message
    assert client.call("bash:jobs") == {"jobs": []}


def test_a_long_command_runs(client):
    assert to_the_end(client, start(client, f"wc -c <<<{'x' * 300_000}"))["stdout"] == "300001\n"


def test_a_pattern_is_awaited_across_writes_and_on_stderr(client):
    job = start(client, "printf rea; sleep 0.1; echo dy; read; echo oops >&2; sleep 999")
    assert expect(client, job, "^ready$") == "ready\n"
    missed = client.call("bash:read", job=job, pattern="ready", timeout=0.05)
    assert (missed["matched"], missed["timed_out"], missed["running"]) == (False, True, True)
    client.call("bash:input", job=job, data="\n")
    assert client.call("bash:read", job=job, pattern="o+ps")["stderr"] == "oops\n"


def test_a_pattern_is_found_in_the_middle_of_a_flood(client):
    job = start(client, "read; seq 1000000; echo needle; exec yes")
    reading = client.start("bash:read", job=job, pattern="needle", timeout=60)
    client.call("bash:input", job=job, data="\n")
    assert client.finish(reading)["matched"]


@pytest.mark.parametrize(("pattern", "why"), [("(", "no regular"), ("(a+)+b", "took over")])
def test_a_bad_pattern_is_refused_and_loses_nothing(client, pattern, why):
    job = start(client, f"echo {'a' * 60}")
    failure = client.error("bash:read", job=job, pattern=pattern)
    assert (failure.code, why in failure.message) == (-32602, True)
    assert to_the_end(client, job)["stdout"] == "a" * 60 + "\n"


def test_a_cancelled_read_loses_nothing(client):
    job = start(client, "echo early; touch printed; read")
    reading = client.start("bash:read", job=job, pattern="never")
    client.sh("until [ -e printed ]; do sleep 0.01; done")
    client.call("call:cancel", id=reading)
    assert client.failure(reading).code == -32800
    assert client.call("bash:read", job=job)["stdout"] == "early\n"


def test_dropped_output_is_counted(client):
    job = start(client, "head -c 3000000 /dev/zero | tr '\\0' x; echo end")
    result = to_the_end(client, job)
    assert result["truncated"] and result["stdout"].endswith("xend\n")
    attach = client.start("bash:attach", job=job)
    assert client.finish(attach) == {"exit_code": 0, "dropped": result["dropped"]}
    kept = sum(len(event["data"]) for event in client.events(attach))
    assert kept + result["dropped"] == 3_000_004
    assert 990_000 < kept < 1_200_000


def test_attach_streams_the_kept_output_and_then_everything(client):
    job = start(client, "echo kept; read; seq 1000000; echo last >&2; exit 4")
    expect(client, job, "kept")
    attach = client.start("bash:attach", job=job)
    assert client.next_event(attach) == {"type": "stdout", "data": "kept\n"}
    client.call("bash:input", job=job, data="\n")
    time.sleep(0.3)  # a slow reader
    assert client.finish(attach) == {"exit_code": 4, "dropped": 0}
    streams = {"stdout": "", "stderr": ""}
    for event in client.events(attach):
        streams[event["type"]] += event["data"]
    assert streams == {"stdout": "".join(f"{n + 1}\n" for n in range(10**6)), "stderr": "last\n"}


def test_a_cancelled_attach_leaves_the_job_running(client):
    job = start(client, "echo up; cat")
    attach = client.start("bash:attach", job=job)
    client.next_event(attach)
    client.call("call:cancel", id=attach)
    assert client.failure(attach).code == -32800
    client.call("bash:input", job=job, data="still", eof=True)
    assert to_the_end(client, job)["stdout"] == "up\nstill"


def test_input_arrives_whole_and_in_order_though_the_job_reads_late(client):
    job = start(client, "until [ -e go ]; do sleep 0.01; done; uniq -c | tr -s ' '")
    calls = [client.start("bash:input", job=job, data=f"{n}\n" * 50_000) for n in range(9)]
    for call in [*calls, client.start("bash:input", job=job, eof=True)]:
        client.finish(call)
    assert "closed" in client.error("bash:input", job=job, data="x").message
    client.sh("touch go")
    assert to_the_end(client, job)["stdout"] == "".join(f" 50000 {n}\n" for n in range(9))
    assert "has ended" in client.error("bash:input", job=job, data="x").message


def test_unread_input_is_limited(client):
    job = start(client, "sleep 999")
    for _ in range(2):
        client.call("bash:input", job=job, data="x" * 12_000_000)
    assert client.error("bash:input", job=job, data="x" * 12_000_000).code == -32004


def test_stop_lets_a_job_clean_up(client):
    job = start(client, "trap 'echo bye; exit 5' TERM; echo up; while :; do sleep 0.05; done")
    expect(client, job, "up")
    assert (
        client.call("bash:stop", job=job) == client.call("bash:stop", job=job) == {"exit_code": 5}
    )
    assert client.call("bash:read", job=job)["stdout"] == "bye\n"


@pytest.mark.parametrize("prefix", ["", "set -m;", "setsid"], ids=["group", "session", "neither"])
def test_stop_warns_a_child_whatever_it_shares_with_the_job(client, prefix):
    child = 'trap "echo bye; exit" TERM; echo up; while :; do sleep 0.05; done'
    job = start(client, f"{prefix} sh -c '{child}' > warned & wait")
    wait_for(lambda: client.bash("cat warned")["stdout"] == "up\n")
    client.call("bash:stop", job=job)
    assert client.sh("cat warned") == "up\nbye\n"


def test_a_signal_reaches_a_process_that_joined_the_group_after_it_was_listed():
    with subprocess.Popen(["sleep", "30"], process_group=0) as leader:
        recipients = proctable.as_group(leader.pid, [leader.pid])
        with subprocess.Popen(["sleep", "30"], process_group=leader.pid) as late:
            proctable.send_signal(recipients, proctable.SIGTERM)
            assert leader.wait() == late.wait() == -proctable.SIGTERM


def test_stop_kills_what_will_not_leave(client):
    job = start(client, "trap '' TERM; setsid sleep 999 & echo $!; wait")
    pid = expect(client, job, r"\d\n")
    assert client.call("bash:stop", job=job) == {"exit_code": 137}
    wait_for(lambda: not is_running(client, pid))


def test_stop_kills_a_stubborn_child_in_another_session(client):
    job = start(client, """setsid sh -c 'trap "" TERM; echo $$; exec sleep 999' & wait""")
    pid = expect(client, job, r"\d\n")
    assert client.call("bash:stop", job=job) == {"exit_code": 143}
    wait_for(lambda: not is_running(client, pid))


def test_what_a_job_leaves_behind_lives_until_it_is_stopped(client):
    job = start(client, "(until [ -e go ]; do sleep 0.01; done; echo late; sleep 999) & echo $!")
    pid = to_the_end(client, job)["stdout"]
    client.sh("touch go")
    wait_for(lambda: client.call("bash:read", job=job)["stdout"] == "late\n")
    client.call("bash:stop", job=job)
    wait_for(lambda: not is_running(client, pid))


def test_closing_bash_ends_its_jobs(client):
    pid = expect(client, start(client, "echo $$; sleep 999"), r"\d\n")
    client.call("session:close", resource="bash")
    wait_for(lambda: not is_running(client, pid))
    assert client.call("bash:jobs") == {"jobs": []}


def test_jobs_are_listed_and_limited(client):
    to_the_end(client, start(client, "exit 2"))
    terminal = client.call("bash:start")["job"]
    assert client.call("bash:jobs")["jobs"] == [
        {"job": 1, "command": "exit 2", "pty": False, "running": False, "exit_code": 2},
        {"job": terminal, "command": None, "pty": True, "running": True, "exit_code": None}
        | {"rows": 24, "cols": 80},
    ]
    for _ in range(63):
        start(client, "read")
    assert client.error("bash:read", job=1).code == -32602  # forgotten, to make room
    assert client.error("bash:start", command="read").code == -32004
    client.call("bash:stop", job=terminal)
    start(client, "read")


@pytest.mark.parametrize("pty", [False, True])
def test_an_unattended_flood_is_held_back_in_the_box(gateway, client, pty):
    job = start(client, "exec yes", pty=pty)
    client.call("bash:read", job=job, pattern="y")
    (yes,) = wait_for(lambda: len(found := gateway.named("yes")) == 1 and found)
    server = psutil.Process(gateway.process.pid)

    def is_calm():
        before = yes.io_counters().write_chars, server.io_counters().read_chars
        began = time.monotonic()
        time.sleep(0.3)
        written = yes.io_counters().write_chars - before[0]
        reached_gateway = server.io_counters().read_chars - before[1]
        ration = (time.monotonic() - began) * (600_000 if pty else 10_000_000)
        return 0 < written < ration and reached_gateway < 1000

    wait_for(is_calm)
    wait_for(lambda: client.call("bash:read", job=job, timeout=0.2)["dropped"])
    client.call("bash:stop", job=job)


def test_a_leading_wildcard_costs_nothing_on_long_lines(client):
    job = start(client, "head -c 500000 /dev/zero | tr '\\0' x; echo; echo ready; read")
    assert client.call("bash:read", job=job, pattern=".*(ready|error).*", timeout=60)["matched"]
