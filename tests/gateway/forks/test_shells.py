"""Shells and jobs, through checkpoints."""

from tests.gateway.forks.helpers import SECRET, fork, save
from tests.harness import run_gateway

SET_UP = r"""
mkdir -p 'odd dir'/$'\xff'; cd 'odd dir'/$'\xff'
plain=$'two\nlines "q" \xff'; export EXPORTED=1; declare -i number=6*7; readonly fixed=yes
list=(a 'b c' [9]=z); declare -A map=([k 1]=v) empty; declare -n ref=plain
unset ZONE; export -n REGION; PATH=/opt/bin:$PATH; IFS=:
shopt -s extglob expand_aliases; set -o noclobber; umask 027
alias ll='echo aliased'
"""
FUNCTIONS = "greet() { case $1 in @(a|b)) ll;; esac; }; export -f greet; alias ll='echo changed'"
SHOW = r"""
printf '%q\n' "$PWD" "${ZONE-unset}"
declare -p plain EXPORTED number fixed list map empty ref REGION PATH IFS API_KEY
declare -f greet; bash -c 'greet a' 2>&1; alias; shopt extglob; umask; echo $-
"""


def test_a_fork_has_every_shell_as_it_was(gateway, client):
    client.sh(SET_UP)
    client.sh(FUNCTIONS)
    client.sh("cd /tmp; mine=other", shell="second")
    before = client.bash(SHOW)["stdout"]
    assert 'declare -A map=(["k 1"]="v" )' in before and "unset" in before
    with fork(gateway, client) as child, fork(gateway, child) as grandchild:
        for each in (client, child, grandchild):
            assert each.bash(SHOW)["stdout"] == before
            assert each.sh("echo $PWD $mine $plain", shell="second") == "/tmp other\n"
        interrupted = child.bash("while :; do :; done", timeout=0.1)
        assert interrupted["timed_out"] and not interrupted["restarted"]
        # What saves a shell as it exits must be the fork's own.
        assert child.bash("late=1; exit 3")["restarted"]
        assert child.sh("echo $late $number") == "1 42\n"
        with fork(gateway, child) as later:
            assert later.sh("echo $late; greet b") == "1\naliased\n"


def test_forks_draw_their_own_random_numbers(gateway, client):
    client.sh("echo $RANDOM $SECONDS")
    saved, drawn = save(client), set()
    for _ in range(2):
        with gateway.connect(f"checkpoint={saved}") as child:
            drawn.add(child.sh("echo $RANDOM $RANDOM $RANDOM"))
    assert len(drawn) == 2


def test_a_large_state(gateway, client):
    client.sh("big=$(head -c 3000000 /dev/zero | tr '\\0' x)")
    with fork(gateway, client) as child:
        assert child.sh("echo ${#big}") == "3000000\n"


def test_other_tools_see_the_main_shell_s_exports_at_the_first_call(gateway, client):
    client.sh("export CHOSEN=yes")
    client.call("code:run", code="x = 1")
    result = client.call("session:checkpoint")
    assert result["not_saved"] == ["code: the variables and imports of python cells"]
    with gateway.connect(f"checkpoint={result['checkpoint']}") as child:
        assert child.call("code:run", code="import os; os.environ['CHOSEN']")["value"] == "'yes'"


def test_a_shell_in_the_middle_of_a_command(gateway, client):
    client.sh("cd /tmp; export KEPT=1; lost=1")
    client.sh("sleep 600 &", shell="other")
    running = client.start("bash:run", command="echo on; until [ -e go ]; do sleep .02; done")
    client.next_event(running)
    result = client.call("session:checkpoint", wait=0)
    assert "running in shell 'main'" in result["not_saved"][0]
    assert result["not_saved"][1:] == ["bash: the background processes of shell 'other'"]
    with gateway.connect(f"checkpoint={result['checkpoint']}") as child:
        assert child.sh("echo $PWD $KEPT $lost") == "/tmp 1\n"
    client.sh("touch /tmp/go", shell="other")
    assert client.finish(running)["exit_code"] == 0


def test_jobs_come_back_if_they_were_started_to(gateway, client):
    client.sh("mkdir app; cd app; export PORT=1")
    once = client.call("bash:start", command="sleep 600")["job"]
    server = client.call("bash:start", command="echo $PWD $PORT; sleep 600", restart=True)["job"]
    terminal = client.call("bash:start", command="stty size; read", pty=True, restart=True)["job"]
    stopped = client.call("bash:start", command="sleep 600", restart=True)["job"]
    client.call("bash:stop", job=stopped)
    client.call("bash:resize", job=terminal, rows=10, cols=50)
    client.sh("cd /; export PORT=2")
    result = client.call("session:checkpoint")
    assert result["not_saved"] == [f"bash: job {once} (sleep 600), started without `restart`"]
    with gateway.connect(f"checkpoint={result['checkpoint']}") as child:
        assert child.call("bash:read", job=server, pattern="\n")["stdout"] == "/workspace/app 1\n"
        assert child.call("bash:read", job=terminal, pattern="\n")["stdout"] == "10 50\n"
        assert child.call("bash:start", command="true")["job"] == stopped + 1
        child.sh("rmdir /workspace/app")
        child.call("session:restore", checkpoint=save(child))
        ended = child.call("bash:read", job=server, timeout=30)
        assert ended["exit_code"] and not ended["stdout"] and "No such file" in ended["stderr"]
    assert client.call("bash:read", job=once)["running"]


def test_the_operator_s_variables_are_not_stored_and_a_fork_gets_the_present_ones(tmp_path):
    def serve(key):
        return run_gateway(tmp_path, {"box": {"env": {"API_KEY": key}}, "resources": {"bash": {}}})

    with serve(SECRET) as gateway, gateway.connect() as client:
        client.sh("own=the-session-s-own")
        client.sh("true", shell="busy")
        client.next_event(client.start("bash:run", command="echo; sleep 600", shell="busy"))
        client.call("bash:start", command='echo "$API_KEY"; sleep 600', restart=True)
        save(client, name="kept", wait=0)
    store = tmp_path / "data/towline/checkpoints"
    stored = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert b"the-session-s-own" in stored and b"the-operator-s-secret" not in stored
    with serve("rotated") as gateway, gateway.connect("checkpoint=kept") as child:
        assert child.sh("echo $API_KEY $own") == "rotated the-session-s-own\n"
        assert child.sh("echo $API_KEY", shell="busy") == "rotated\n"
        assert child.call("bash:read", job=1, pattern="\n")["stdout"] == "rotated\n"


def test_an_unconfined_fork_s_shell_points_into_its_own_folder(tmp_path):
    config = {"box": {"provider": "none"}, "resources": {"bash": {}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        client.sh("mkdir app; cd app; OUT=$PWD/out")
        with fork(gateway, client) as child:
            child.sh('[[ $PWD == "$WORKSPACE/app" ]] && touch "$OUT"')
        assert client.sh("ls") == ""
