import base64
import fcntl
import io
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
from functools import partial

import pytest
from PIL import Image

from tests.gateway.sample import sample_gateway, session_id
from tests.harness import towline, towline_command, towline_environment


@pytest.fixture
def cli(gateway, tmp_path):
    env = {"TOWLINE_URL": gateway.url}
    return lambda *words, **options: towline(tmp_path, *words, env=env, **options)


@pytest.mark.parametrize(
    ("words", "code", "stdout", "stderr"),
    [
        (["bash:run", "command=echo a=b; echo e >&2; exit 3"], 3, "a=b\n", "e\n"),
        (["bash:run", "command=true", "stream=false"], 0, "", ""),
        (["bash:run", "command=cat", "stdin=123", "stream=false"], 0, "123", ""),
        (["bash:run", "command=sleep 9", "timeout=0.1"], 124, "", "timed out"),
        (["code:run", "code=print(1); 2"], 0, "1\n2\n", ""),
        (["code:run", "code=1/0"], 1, "", "ZeroDivisionError"),
        (["echo", "value=[1]", "--json"], 0, "[1]\n", ""),
        (["echo", 'value:="1"'], 0, '"1"\n', ""),
        (["echo", "value=a", "--json", "repeat=2"], 0, '"aa"\n', ""),
        (["bash:rnu"], 125, "", "Did you mean bash:run"),
        (["bash:run", "ls"], 125, "", "key=value"),
        (["echo", "--json", "value=1"], 0, "1\n", ""),
        (["echo", os.fsdecode(b"value=\xff")], 125, "", "not UTF-8"),
        (["echo", 'value:="\\ud83d"'], 125, "", "not JSON"),
        (["bash:run", "command=true", "timeout=NaN"], 125, "", "timeout"),
        (["echo", "value@=absent"], 125, "", "absent"),
    ],
)
def test_call(cli, words, code, stdout, stderr):
    done = cli("call", *words)
    assert (done.returncode, done.stdout) == (code, stdout) and stderr in done.stderr


def test_output_is_utf_8_in_any_locale(gateway, tmp_path):
    env = {"TOWLINE_URL": gateway.url, "PYTHONIOENCODING": "latin-1"}
    done = towline(tmp_path, "call", "bash:run", "command=echo 日本", env=env, text=False)
    assert done.stdout == "日本\n".encode()


def test_images_are_saved_and_downloads_go_to_stdout(cli, client, tmp_path):
    Image.new("RGB", (3, 2), "red").save(picture := io.BytesIO(), "PNG")
    client.call("file:upload", path="red.png", data=base64.b64encode(picture.getvalue()).decode())
    joined = ["path=red.png", "--session", session_id(client)]
    (tmp_path / "towline-1.png").write_text("mine")
    assert json.loads(cli("call", "file:read", *joined).stdout)["image"]["data"] == "towline-2.png"
    assert (tmp_path / "towline-2.png").read_bytes() == picture.getvalue()
    assert cli("call", "file:download", *joined, text=False).stdout == picture.getvalue()


def test_values_too_long_for_a_command_line_come_from_files(cli, client, tmp_path):
    joined = ["--session", session_id(client)]
    for tool, key, content in [
        ("file:upload", "data", os.urandom(1_000_000)),
        ("file:write", "content", "\ufeff[1,\r\n2]".encode()),
    ]:
        (tmp_path / "local").write_bytes(content)
        assert cli("call", tool, "path=copy", f"{key}@=local", *joined).returncode == 0
        assert cli("call", "file:download", "path=copy", *joined, text=False).stdout == content
    assert cli("call", "echo", "value@=local", "--json").stdout == "[1, 2]\n"
    assert cli("call", "bash:run", "command=cat", "stdin@=/dev/stdin", input="7").stdout == "7"


def test_waiting_for_a_pipe_holds_no_session_and_yields_to_ctrl_c(gateway, client, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    env = towline_environment(tmp_path, {"TOWLINE_URL": gateway.url})
    command = towline_command("call", "bash:run", "command=cat", f"stdin@={pipe}")
    before = {session["id"] for session in client.call("session:list")["sessions"]}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, env=env, preexec_fn=heed) as waiting, pipe.open("w"):
        assert {session["id"] for session in client.call("session:list")["sessions"]} <= before
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait(60) == 130


def test_doctor_ends_quietly_when_its_reader_has_left(tmp_path):
    (tmp_path / "config.json").write_text('{"resources": {"bash": {}}}')
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = towline_environment(tmp_path)
    with subprocess.Popen(towline_command("doctor"), cwd=tmp_path, env=env, **pipes) as doctor:
        doctor.stdout.close()
        assert (doctor.stderr.read(), doctor.wait(60)) == (b"", 141)


def test_output_that_a_job_no_longer_has_is_owned_up_to(cli, client):
    job = client.call("bash:start", command="seq 400000")["job"]
    client.call("bash:attach", job=job)
    done = cli("call", "bash:read", f"job={job}", "--session", session_id(client))
    assert done.stdout.endswith("400000\n") and "too old to be kept" in done.stderr


@pytest.mark.parametrize("words", [["call", "session:info"], ["mcp"]])
def test_waiting_for_a_full_gateway_is_announced(tmp_path, words):
    with sample_gateway(tmp_path, max_sessions=1) as gateway, gateway.connect() as occupant:
        env = towline_environment(tmp_path, {"TOWLINE_URL": gateway.url})
        pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(towline_command(*words), env=env, **pipes) as waiting:
            assert "max_sessions). (503) Trying again" in waiting.stderr.readline()
            occupant.socket.close()
            assert waiting.wait(60) == 0


def test_tools_and_sessions(cli, gateway):
    assert "Unavailable: its warm-up failed" in cli("tools").stdout
    assert 'string = "main"' in cli("tools", "bash:run").stdout
    assert "How much." in cli("tools", "counter:add").stdout
    with gateway.connect("label=a%1Bb") as client:
        [row] = [x for x in cli("sessions").stdout.splitlines() if x.startswith(session_id(client))]
    assert row.split()[1:3] == ["main", "ab"]


def test_shell(gateway, tmp_path):
    keyboard, terminal = pty.openpty()
    screen = b""

    def type_and_see(keys, text):
        nonlocal screen
        os.write(keyboard, keys)
        while text not in screen:
            assert select.select([keyboard], [], [], 60)[0], screen
            screen += os.read(keyboard, 4096)

    before = termios.tcgetattr(terminal)
    env = towline_environment(
        tmp_path, {"TOWLINE_URL": gateway.url, "COLUMNS": None, "LINES": None}
    )
    with subprocess.Popen(
        towline_command("shell", "--workspace", "typed"), stdin=terminal, stdout=terminal, env=env
    ) as shell:
        try:
            type_and_see(b"", b"$ ")
            type_and_see("python3 -c 'print(\"é%d\" % 42); input()'\r".encode(), "é42".encode())
            fcntl.ioctl(keyboard, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
            shell.send_signal(signal.SIGWINCH)
            type_and_see(b"\x03", b"KeyboardInterrupt")
            type_and_see(b"until stty size | grep 111; do sleep 0.05; done\r", b"33 111")
            os.write(keyboard, b"touch left; exit 7\r")
            assert shell.wait(60) == 7 and termios.tcgetattr(terminal) == before
        finally:
            shell.kill()
            os.close(keyboard)
            os.close(terminal)
    with gateway.connect("workspace=typed&if_held=take_over") as client:
        assert client.sh("ls") == "left\n"
