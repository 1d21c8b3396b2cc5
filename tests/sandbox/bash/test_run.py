import subprocess

import pytest

from tests.harness import wait_for


@pytest.fixture(scope="module", params=["bubblewrap", "none"])
def config(request):
    return {"box": {"provider": request.param}, "resources": {"bash": {}}}


@pytest.fixture
def client(client):
    yield client
    assert client.sh("echo ok") == "ok\n"


def is_running(client, pid):
    return client.bash(f"grep -q '^State:.[^Z]' /proc/{pid.strip()}/status")["exit_code"] == 0


@pytest.mark.parametrize(
    "command",
    [
        "cat <<'END'\nlast $line\nEND",
        "cat <<END\n\tone\ttwo\nEND\n",
        "cat <<END\nnever closed",
        "echo hi # note",
        "# only a comment",
        "",
        "cat",
        "read -r line; echo $?",
        r"printf 'a\n\nb'",
        r"printf 'a\xffb\0c\r\n'",
        "echo out; echo err >&2; (exit 7)",
        "echo 'wow!' \"it's!\" !!",
        "no-such-command",
        "true\nno-such-command\necho $LINENO $0 $#",
        "echo 测试 é 🎉",
        "yes | head -1; echo ${PIPESTATUS[@]}",
        "echo x; exit 3",
        "set -e; false; echo unreachable",
        "set -u; echo ${UNSET_NAME-fine}",
        "trap 'echo bye $?' EXIT; echo hi; false",
        "trap 'echo bye' EXIT; exit 4",
        "trap - EXIT; echo hi",
        "trap 'echo bye; exit 5' EXIT; echo hi",
        "echo slow > >(sleep 0.2; cat)",
        "exec echo replaced",
        "echo late > >(cat)",
        "echo direct >/dev/stderr; echo too >/dev/stdout",
        "exec 3>&1 10>&1; echo three >&3",
        "ls /proc/self/fd",
        "-x",
        "test -t 0 || test -t 1 || echo no terminal",
        "f() { return 5; }; f",
        "kill -9 $$",
        "echo one \\\n two",
    ],
)
def test_a_command_behaves_as_under_bash_c(client, command):
    expected = subprocess.run(
        ["bash", "--norc", "-c", "--", command],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        env={"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"},
    )
    result = client.bash(command)
    assert result["stdout"] == expected.stdout.decode(errors="replace")
    assert result["stderr"] == expected.stderr.decode()
    assert result["exit_code"] == (137 if expected.returncode == -9 else expected.returncode)


@pytest.mark.parametrize(
    "command",
    [
        "echo one; break; echo two",
        "echo 'one'\nfalse || continue\necho two",
        "for n in one; do echo $n; done; if true; then break; fi; echo two",
        "for n in one more; do echo $n; break 2; done; echo two",
        "while :; do echo one; break; done; declare two=two",
        "cat >a.c <<'END'\ncase 1:\n  break;\nEND\necho one; declare two=two",
        "echo 'declare two=two' >lib; : ';break;'; echo one; . ./lib",
        "python3 -c 'for n in [1]:\n print(\"one\")\n break'; declare two=two",
    ],
)
def test_a_break_ends_no_more_than_its_own_loops(client, command):
    assert (
        client.sh(f"{command}; cd /tmp") + client.sh('[ -z "$two" ] || echo $two') == "one\ntwo\n"
    )
    assert client.sh("pwd") == "/tmp\n"


@pytest.mark.parametrize(
    ("command", "complaint"),
    [('echo "abc', "unexpected EOF"), ("if then", "syntax error"), ("echo $(if", "unexpected")],
)
def test_a_syntax_error_is_a_result(client, command, complaint):
    result = client.bash(command)
    assert result["exit_code"] != 0 and complaint in result["stderr"] and not result["timed_out"]


def test_state_carries_over(client):
    assert client.bash("cd /tmp; export V=1; f() { echo F; }")["cwd"] == "/tmp"
    assert client.sh("pwd; echo $V; f") == "/tmp\n1\nF\n"


@pytest.mark.parametrize(("ending", "code"), [("exit 3", 3), ("set -e; false", 1)])
def test_state_survives_the_end_of_bash(client, ending, code):
    client.sh("export OLD=$'a\\nb'; plain=2; list=(x 'y z'); f() { echo F; }")
    result = client.bash(f"cd /usr; export V=1; unset PAGER; echo x; {ending}")
    assert (result["stdout"], result["exit_code"], result["restarted"]) == ("x\n", code, True)
    assert result["cwd"] == "/usr"
    after = client.bash('pwd; printenv V OLD; echo $plain "${list[1]}" ${PAGER-gone}; f')
    assert (after["stdout"], after["restarted"]) == ("/usr\n1\na\nb\n2 y z gone\nF\n", False)


@pytest.mark.parametrize("ending", ["exit 1", "set -e; false", "x=$(sleep 30)"])
def test_a_functions_locals_end_with_bash(client, ending):
    client.sh(
        "x=global; hidden=kept; declare -A map=([k]=v); declare -r fixed=1;"
        "outer() { local x=1 only=2 hidden IFS=, PATH=/bin; local -r frozen=3;"
        f"local -n link=map; passed=4 inner; }}; inner() {{ local x=5; made=$'6\\n7'; {ending}; }}"
    )
    path = client.sh("echo $PATH")
    for _ in range(2):  # the second bash has the first one's functions
        assert client.bash("outer", timeout=1)["restarted"]
    assert client.sh("declare -p x hidden; echo $fixed ${map[k]} $made; printenv PATH") == (
        f'declare -- x="global"\ndeclare -- hidden="kept"\n1 v 6 7\n{path}'
    )
    assert client.sh("echo ${only-no} ${frozen-no} ${link[k]-no} ${passed-no}") == "no no no no\n"


def test_global_namerefs_outlast_a_bash_that_ends_in_a_function(client):
    client.sh(
        "a=1 b=(2 3) plain=a; declare -n ref=a item=b[1] hidden=a;"
        "f() { local hidden; local -n plain=b own=a; exit; }"
    )
    listing = "declare -p a b plain ref item hidden"
    before = client.sh(listing)
    for _ in range(2):
        assert client.bash("f")["restarted"]
    assert client.sh(f"{listing}; echo ${{own-no}}") == before + "no\n"


@pytest.mark.parametrize("ending", ["exec true", "kill -9 $$"])
def test_exported_state_survives_a_sudden_end(client, ending):
    client.sh("cd /usr; export V=1")
    assert client.bash(ending)["restarted"]
    assert client.sh("pwd; echo $V") == "/usr\n1\n"


def test_errexit_ends_with_its_call(client):
    client.sh("set -eux")
    result = client.bash("false; echo $NOT_SET.")
    assert (result["stdout"], result["stderr"], result["restarted"]) == (".\n", "", False)


def test_a_background_job_lives_on_and_is_never_heard_again(client):
    assert client.sh("sleep 600 & echo done", timeout=30) == "done\n"
    client.sh("while :; do echo NOISE; echo NOISE >&2; echo >>beats; sleep 0.01; done &")
    wait_for(lambda: int(client.sh("wc -l <beats || echo 0")) > 5)
    result = client.bash("sleep 0.1; echo quiet")
    assert (result["stdout"], result["stderr"]) == ("quiet\n", "")


@pytest.mark.parametrize(
    "hang",
    [
        "sleep 30",
        "sleep 300 & wait",
        "while :; do :; done",
        "f() { while :; do sleep 0.01; done; }; for i in 1 2; do f; done",
        "trap '' INT TERM; sleep 30",
        "set -e; sleep 30 | cat",
        "(sleep 300 &); setsid sleep 300 | cat",
        "source <(echo 'while :; do :; done')",
    ],
)
def test_a_timeout_ends_the_command_and_nothing_else(client, hang):
    client.sh("kept=1; sleep 600 & earlier=$!")
    result = client.bash(f"echo BEFORE; also=2; {hang}; echo AFTER\necho LATER", timeout=0.7)
    assert (result["stdout"], result["stderr"]) == ("BEFORE\n", "")
    assert (result["timed_out"], result["exit_code"], result["restarted"]) == (True, 124, False)
    after = client.bash("echo $kept $also; kill -0 $earlier && echo alive")
    assert (after["stdout"], after["stderr"]) == ("1 2\nalive\n", "")
    sleepers = "grep -als 'sleep.30' $(grep -ls \"^PPid:.\\($$\\|$PPID\\)$\" /proc/*/status | sed s/status/cmdline/)"  # noqa: E501
    assert client.bash(sleepers)["stdout"] == ""


@pytest.mark.parametrize(
    "command",
    [
        'rm -rf "d/$(sleep 30; echo sub)"',
        '(rm -rf "d/$(sleep 30; echo sub)"); :',
        'f() { rm -rf "d/$(sleep 30)"; }; f | cat',
        'echo "$(sleep 30)" >d/keep',
        "while read -r line; do :; done < <(sleep 30); rm -r d",
        "sleep 30; { echo a; } >d/keep",
        "f() { sleep 30; }; f; (echo a) >d/keep",
        "sleep 30 || for i in $(rm -r d); do :; done",
    ],
)
def test_nothing_more_of_an_interrupted_command_runs(client, command):
    client.sh("mkdir -p d/sub; echo kept >d/keep; plain=1; g() { echo G; }; sleep 600 & job=$!")
    assert client.bash(command, timeout=0.4)["timed_out"]
    assert (
        client.sh("cat d/keep; echo $plain; g; kill -0 $job; echo over >d/keep") == "kept\n1\nG\n"
    )


def test_an_interrupted_commands_exit_trap_runs_then_and_not_later(client):
    assert client.bash("mkdir w; trap 'rm -r w; echo bye' EXIT; sleep 30", timeout=0.4)["timed_out"]
    assert client.sh("mkdir w") == "" and client.sh("ls") == "w\n"


def test_a_scripts_header_ends_with_its_call(client):
    client.sh("set -a -o pipefail; trap 'exit 1' ERR")
    assert (
        client.sh(f"false; yes | grep -q y && env true && echo found # {'x' * 200_000}")
        == "found\n"
    )


def test_a_new_shell_takes_over_options_and_a_lost_directory(client):
    client.sh("shopt -s extglob; umask 077; mkdir d; cd d; rmdir ../d")
    client.sh("f() { case 12 in +([0-9])) echo number;; esac; }")
    assert client.bash("trap 'echo bye' EXIT; exit 1")["cwd"] == client.sh("pwd -P").strip()
    assert client.sh("f; umask") == "number\n0077\n"


def test_a_bash_that_cannot_be_interrupted_is_replaced(client):
    client.sh("export V=1")
    result = client.bash("trap '' 62; while :; do :; done", timeout=0.3)
    assert result["timed_out"] and result["restarted"]
    assert client.sh("echo $V") == "1\n"


@pytest.mark.parametrize(
    "sabotage",
    [
        "exec >/dev/null",
        "exec <&- >&- 2>&-",
        "set -x",
        "set -v",
        "set -C",
        "set -a",
        "set -o posix",
        "PS1=x",
        "trap '' INT",
        "PATH=",
        "IFS=0123456789",
        "TMOUT=1",
        "read() { :; }; printf() { :; }; eval() { :; }",
        "shopt -s expand_aliases; alias builtin=false",
        "break",
        "set -r",
        "ulimit -n 5",
        "command() { :; }",
        "trap 'echo D' DEBUG",
        "continue",
        "break 5",
        'rm -rf "$PWD"',
        "kill 0",
        "unset $(compgen -v) 2>/dev/null",
    ],
)
def test_later_calls_still_answer(client, sabotage):
    assert not client.bash(sabotage, timeout=30)["timed_out"]
    assert client.sh("echo still", timeout=30) == "still\n"


def test_output_streams_before_the_command_ends(client):
    call = client.start(
        "bash:run", command="echo a; until [ -e go ]; do sleep 0.01; done; echo b >&2"
    )
    assert client.next_event(call) == {"type": "stdout", "data": "a\n"}
    client.sh("touch go", shell="other")
    assert client.finish(call)["stderr"] == "b\n"
    assert client.events(call) == [{"type": "stderr", "data": "b\n"}]


def test_the_stream_is_whole_and_the_result_is_cut(client):
    call = client.start("bash:run", command="seq -f 'é%g' 500000")
    result = client.finish(call)
    assert "".join(e["data"] for e in client.events(call)) == "".join(
        f"é{n:g}\n" for n in range(1, 500_001)
    )
    assert result["truncated"] and len(result["stdout"]) < 31_000
    assert result["stdout"].startswith("é1\n") and result["stdout"].endswith("é500000\n")


def test_output_that_json_inflates_still_fits_frames(client):
    call = client.start("bash:run", command="head -c 3000000 /dev/zero")
    client.finish(call)
    assert sum(len(event["data"]) for event in client.events(call)) == 3_000_000


def test_streaming_can_be_turned_off(client):
    call = client.start("bash:run", command="echo hi", stream=False)
    assert client.finish(call)["stdout"] == "hi\n" and client.events(call) == []


def test_large_commands_and_input(client):
    assert client.sh("wc -c", stdin="é" * 1_000_000) == "2000000\n"
    assert client.sh(f"wc -c <<'END'\n{'x' * 2_000_000}\nEND") == "2000001\n"
    assert client.error("bash:run", command="a\0b").code == -32602


def test_one_shell_keeps_order_and_others_keep_apart(client):
    calls = [client.start("bash:run", command=f"n+={i % 10}") for i in range(100)]
    assert client.sh("echo $n") == "0123456789" * 10 + "\n"
    assert all(client.finish(call)["exit_code"] == 0 for call in calls)
    assert client.sh("echo [$n]", shell="second") == "[]\n"


def test_cancelling_interrupts_and_keeps_state(client):
    call = client.start("bash:run", command="v=1; sleep 300 & echo $!; wait")
    pid = client.next_event(call)["data"]
    assert client.call("call:cancel", id=call) == {"cancelled": True}
    assert client.failure(call).code == -32800
    assert client.sh("echo $v") == "1\n" and not is_running(client, pid)


def test_closing_the_resource_ends_shells_but_keeps_files(client):
    pid = client.sh("v=1; echo kept >file; sleep 300 & echo $!")
    client.call("session:close", resource="bash")
    assert client.sh("cat file; echo [$v]") == "kept\n[]\n"
    wait_for(lambda: not is_running(client, pid))


def test_git_waits_on_no_pager_or_editor(client):
    client.sh("git init -q . && git config user.name a && git config user.email a@example.com")
    assert "empty commit message" in client.bash("git commit --allow-empty", timeout=30)["stderr"]
    assert "first" in client.sh("git commit -q --allow-empty -m first && git -p log", timeout=30)
