"""The text of a result: readable, and still there when it is cut."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.content.in_box.escapes import drop_redraws, resolve

BAR = r"""
for n in {1..%d}; do
    printf '\r\e[32m%%5d\e[0m %%60s' $n '#'; ((n == %d)) && printf '\nwarning: low tide\n'
done; echo
"""


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "code": {}}}


def words(text):
    return [line.split() for line in text.splitlines()]


def saved_path(text):
    return re.search(r"of it is in (\S+) …", text)[1]


@pytest.mark.parametrize("redraws", [2000, 30_000])
def test_a_progress_bar_leaves_its_last_state_and_the_warning(client, redraws):
    call = client.start("bash:run", command=BAR % (redraws, redraws // 2))
    result = client.finish(call)
    expected = [[str(redraws // 2), "#"], ["warning:", "low", "tide"], [str(redraws), "#"]]
    assert words(result["stdout"]) == expected and not result["truncated"]
    assert "".join(event["data"] for event in client.events(call)).count("\r\x1b[32m") == redraws


@pytest.mark.parametrize("pty", [False, True])
def test_so_it_does_in_a_job(client, pty):
    job = client.call("bash:start", command=BAR % (2000, 1000), pty=pty)["job"]
    assert len(words(client.call("bash:read", job=job, timeout=60)["stdout"])) == 3


def test_so_it_does_in_a_cell_and_raw_keeps_everything(client):
    code = r"for n in range(9): print(f'\r\x1b[1m{n}', end='')"
    assert client.call("code:run", code=code)["stdout"] == "8"
    assert client.sh(r"printf '\ra\e[0m\rb'", raw=True) == "\ra\x1b[0m\rb"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("a\r\n\x1b[1;31mb\x1b[m\r\n", "a\r\nb\r\n"),
        ("name,tide\rOslo,1\r", "name,tide\rOslo,1\r"),  # a file whose lines end with CR
        ("\rloading\rdone\n", "done\n"),
        ("loading\r\x1b[Kdone\n", "done\n"),
        ("loading\r       \rdone\n", "done\n"),
        ("got 1/9\rgot 9/9\rdone\n", "got 9/9\rdone\n"),
        ("10%\r100%\r", "100%"),
        ("frame=1 rate=5kbits/s\rframe=2 rate=6kbits/s\n", "frame=2 rate=6kbits/s\n"),  # ffmpeg
        ("[==> ] 1 of 2\r[====] 2 of 2\n", "[====] 2 of 2\n"),
        ("Counting:  50% (1/2)\rCounting: 100% (2/2)\n", "Counting: 100% (2/2)\n"),
        ("wait\r\x1b[K", ""),
        ("at  5%\b\b\b10%", "at 10%"),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\n", "a 2\nb 2\n"),
        ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\", "link"),
    ],
)
def test_resolving(written, shown):
    assert resolve(written) == shown


@pytest.mark.parametrize(
    "text",
    [
        "name,share\rOslo,10%\rOslo,20%\rOslo,30%\rOslo,40%\rOslo,50%",  # a file with CRs
        "first\rsecond\rthird\n",  # that, and then `echo`
        "1\r2\r3\r4\r5\r6\n",
        "Oslo,1\r,new\nRome,2\r,new\n",  # awk or paste, on a file with CRLFs
        "[Oslo\r]\n5\r 7\n",
        "Oslo 1\rOslo 2\rOslo 3\rOslo 4\rOslo 5\rOslo 6\n",
        "Oslo 1/2/2027\rOslo 2/2/2027\rOslo 3/4\rOslo 3/5\n",
        "Mali 10%\rMail 20%\n",  # the same letters
    ],
)
def test_text_before_a_files_carriage_return_stays(client, text):
    assert client.sh("cat", stdin=text) == drop_redraws(text) == text


STATES = ["a 1%\r" * 4, "a 1\r" * 4, "\x1b[Ka 2%\r", "b\x1b[K\r", "a,1\r", "   \r"]
TEXT = st.lists(st.sampled_from([*STATES, "b\r", "\r", "\n", "\x1b[0m", "\x1b[1A"])).map("".join)


@given(TEXT, TEXT, TEXT)
def test_dropping_redraws_early_changes_nothing(before, piece, after):
    before = "\rx\n" + before
    shortened = drop_redraws(piece, before.rpartition("\n")[2] or piece)
    assert resolve(before + shortened + after) == resolve(before + piece + after)


def test_output_that_was_cut_can_be_read_from_a_file(client):
    path = saved_path(client.sh("seq 50000"))
    assert client.bash(f"seq 50000 | cmp - {path}")["exit_code"] == 0
    path = saved_path(client.call("code:run", code="print('é' * 40000)")["stdout"])
    assert client.sh(f"wc -m < {path}") == "40001\n"


def test_saved_output_takes_little_of_the_disk(client):
    for _ in range(9):
        text = client.sh("seq 400000", stream=False)
    assert f"[… {2_688_895 - 30_000} characters omitted; more of it" in text
    assert client.sh(f"sed -n '60000p; $p' {saved_path(text)}") == "60000\n400000\n"
    assert int(client.sh("cat /tmp/stdout-* | wc -c")) <= 8 * 2**20
    client.sh("chmod a-w /tmp")
    assert "characters omitted …" in client.sh("seq 50000")


def test_a_line_that_wraps_on_a_terminal_is_not_taken_for_a_redrawn_one(client):
    job = client.call("bash:start", cols=40)["job"]
    client.call("bash:read", job=job, pattern=r"\$ ")
    line, echo = ": " + "x" * 70, client.start("bash:attach", job=job)
    for character in line:  # readline wraps in this way only what is typed slowly
        client.call("bash:input", job=job, data=character)
        client.next_event(echo)
    client.call("bash:input", job=job, data="; exit\r")
    assert client.call("bash:read", job=job, timeout=60)["stdout"].startswith(line)
