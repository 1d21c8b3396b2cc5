import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

SOURCE = b"""\
def area(width, height):
    return width * height


def perimeter(width, height):
    total = width + height
    return 2 * total
"""


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\nb\nc", "b", "x\ny", b"a\nx\ny\nc"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\nc\r\n", "b", "x\ny", b"a\r\nx\ny\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"\xef\xbb\xbfa\n", "a", "é", b"\xef\xbb\xbf\xc3\xa9\n"),
        (b"caf\xe9 = 1\n\xff", "1", "2", b"caf\xe9 = 2\n\xff"),
        ("\ufeffa\r\nb".encode("utf-16-be"), "a\nb", "测", "\ufeff测".encode("utf-16-be")),
        (b"a.*b\r\n$1\r\n", ".*b\n$1", r"\1\g<0>", b"a\\1\\g<0>\r\n"),
    ],
)
def test_only_the_bytes_asked_for_change(client, disk, before, old, new, after):
    disk["a"] = before
    assert client.call("file:edit", path="a", old=old, new=new)["replacements"] == 1
    assert disk["a"] == after


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_an_edit_with_other_line_ends_is_that_of_the_clean_file(client, newline):
    text = st.text("ab\n", max_size=6)

    @settings(max_examples=40)
    @given(text, text.filter(bool), text, text)
    def check(head, old, tail, new):
        clean = f"first\nsecond{head}{old}{tail}"
        client.call("file:write", path="a", content=clean.replace("\n", newline))
        edited = client.call("file:edit", path="a", old=old, new=new, replace_all=True)
        assert edited["line"] == clean.count("\n", 0, clean.index(old)) + 1
        expected = clean.replace(old, new).replace("\n", newline)
        assert client.call("file:read", path="a")["content"] == expected

    check()


def test_two_encodings_are_never_mixed(client, disk):
    disk["a"] = before = "café: 1\n".encode("cp1252")
    assert "`encoding`" in client.error("file:edit", path="a", old="1", new="€").message
    assert (
        "'测'" in client.error("file:edit", path="a", old="1", new="测", encoding="cp1252").message
    )
    assert disk["a"] == before
    client.call("file:edit", path="a", old="é: 1", new="é: €", encoding="cp1252")
    assert disk["a"] == "café: €\n".encode("cp1252")


@pytest.mark.parametrize(
    ("old", "shown"),
    [
        (
            "total = width + height\nreturn 2 * total",
            "6:     total = width + height\n7:     return",
        ),
        ("def perimetre(width, height):", "5: def perimeter(width, height):"),
        ("return width*height", "2:     return width * height"),
        ("zzzzzz", "Nothing like it"),
        (" \t", "Nothing like it"),
    ],
)
def test_a_missing_match_shows_the_nearest_lines(client, disk, old, shown):
    disk["a"] = SOURCE
    assert shown in client.error("file:edit", path="a", old=old, new="").message
    assert disk["a"] == SOURCE


def test_an_ambiguous_match_shows_each_place(client, disk):
    disk["a"] = SOURCE
    message = client.error("file:edit", path="a", old="return", new="yield").message
    assert "2 times" in message
    assert message.endswith("2:     return width * height\n7:     return 2 * total")
    assert disk["a"] == SOURCE
    edited = client.call("file:edit", path="a", old="return", new="yield", replace_all=True)
    assert edited.items() > {"path": "/workspace/a", "replacements": 2, "line": 2}.items()


def test_matches_that_overlap_are_ambiguous(client, disk):
    disk["a"] = b"x\nx\nx\n"
    assert "2 times" in client.error("file:edit", path="a", old="x\nx", new="").message


def test_the_mode_is_kept_and_edits_sent_together_all_land(client):
    client.sh("seq -f 'line %g.' 20 > a; chmod 750 a")
    calls = [
        client.start("file:edit", path="a", old=f"line {n}.", new="done") for n in range(1, 21)
    ]
    assert [client.finish(call)["line"] for call in calls] == list(range(1, 21))
    assert client.sh("uniq a; stat -c %a a") == "done\n750\n"


def test_a_huge_line_is_edited_and_a_huge_file_is_refused(client):
    client.sh("{ head -c 5000000 /dev/zero | tr '\\0' x; printf old; } > a")
    assert len(client.error("file:edit", path="a", old="xoldy", new="").message) < 1000
    client.call("file:edit", path="a", old="old", new="new")
    assert client.sh("tail -c 4 a; truncate -s 1G a") == "xnew"
    failure = client.error("file:edit", path="a", old="new", new="")
    assert (failure.code, "128 MB" in failure.message) == (-32004, True)


def test_python_runs_an_edit_made_within_the_same_second(client):
    # A date ahead stands for "this very second", however slow the machine is.
    client.sh("echo 'print(0)' > m.py; touch -d '1 hour' m.py; python3 -m compileall -q m.py")
    for n in 1, 2:
        before = int(client.sh("stat -c %Y m.py"))
        client.call("file:edit", path="m.py", old=str(n - 1), new=str(n))
        assert int(client.sh("stat -c %Y m.py")) == before + 1
        assert client.sh("python3 -c 'import m'") == f"{n}\n"


def test_utf_8_with_a_stray_byte_is_edited_once_its_encoding_is_named(client, disk):
    disk["a"] = "café ".encode() + b"\xff"
    assert "utf-8 if" in client.error("file:edit", path="a", old="café", new="thé").message
    client.call("file:edit", path="a", old="café", new="thé", encoding="utf-8")
    assert disk["a"] == "thé ".encode() + b"\xff"


def test_millions_of_ambiguous_matches_are_not_all_counted(client):
    client.sh("yes | head -c 30000000 > a")
    assert "at least 1000 times" in client.error("file:edit", path="a", old="y", new="").message


def test_a_difference_that_cannot_be_seen_is_named(client, disk):
    disk["a"] = "the cafe\u0301 is\u00a0open today\n".encode()
    failure = client.error("file:edit", path="a", old="the café is open today", new="")
    assert "hold U+00A0, U+0301" in failure.message
    disk["a"] = b"\treturn total\n"
    assert "hold a tab" in client.error("file:edit", path="a", old=" return total", new="").message


def test_a_long_old_is_not_worked_on_by_the_supervisor_itself(client, disk):
    def peak_kb():
        return int(client.sh("awk '/^VmHWM/ {print $2}' /proc/$PPID/status"))

    disk["a"] = b"a\r\nb\r\n"
    before = peak_kb()
    assert "is not in" in client.error("file:edit", path="a", old="x\n" * 30_000, new="").message
    assert peak_kb() - before < 15_000


def test_an_edit_shows_its_outcome(client):
    client.sh("seq 101 120 > n")
    edited = client.call("file:edit", path="n", old="105", new="a\nb")
    assert edited["snippet"] == "3: 103\n4: 104\n5: a\n6: b\n7: 106\n8: 107"
    lines = client.call("file:edit", path="n", old="120", new="x\n" * 500)["snippet"].split("\n")
    assert len(lines) <= 13 and "…" in lines and lines[0] == "19: 118"
