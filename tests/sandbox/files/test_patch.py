import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.server.backends.resources.files.in_box.hunks import apply_hunks
from sandbox.server.backends.resources.files.in_box.patch_format import parse
from schemas.errors import ToolError

BOM = b"\xef\xbb\xbf"
#: Few and awkward, so that lines repeat and look like a patch's own.
LINES = st.lists(st.sampled_from(["a", "b", "", " a", "-- x", "++ y", "@@", "\\", "é\f"]))


def patched(text, patch):
    (change,) = parse(patch)
    return apply_hunks(text, change, "f")


def diff(old, new, context):
    split = [[line + "\n" for line in text.split("\n")] for text in (old, new)]
    lines = [[*whole, last[:-1]] if last != "\n" else whole for *whole, last in split]
    found = difflib.unified_diff(*lines, "a/f", "b/f", n=context)
    return "".join(x if x[-1] == "\n" else x + "\n\\ No newline at end of file\n" for x in found)


@given(LINES, LINES, st.integers(0, 3), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_a_diff_turns_its_old_text_into_its_new_one(old, new, context, end, as_lf):
    old, new = "\n".join(old), "\n".join(new)
    if old == new:
        return
    saved_old, saved_new = old.replace("\n", end), new.replace("\n", end)
    patch = (
        diff(old, new, context) if as_lf and "\n" in old else diff(saved_old, saved_new, context)
    )
    assert patched(saved_old, patch) == saved_new


@given(st.lists(st.sampled_from(" -+"), min_size=1), st.integers(0, 5))
def test_openais_form_finds_its_place_without_numbers(marks, lead):
    hunk = [" start", *(f"{mark}line {number}" for number, mark in enumerate(marks))]
    old, new = ("x\n" * lead + "".join(f"{h[1:]}\n" for h in hunk if h[0] != m) for m in "+-")
    patch = "\n".join(["*** Begin Patch", "*** Update File: f", "@@", *hunk, "*** End Patch"])
    assert patched(old, patch) == new


PIECES = [
    *("--- a/f", "+++ b/f", "--- /dev/null", "+++ /dev/null", "diff --git a/f b/f", '--- "\\'),
    *("@@ -1,2 +1 @@", "@@ -0,0 +1 @@", "@@", "@@ a", " a", "-a", "+b", "", "\\", "rename to g"),
    *("*** Update File: f", "*** Add File: f", "*** Delete File: f", "*** End of File", "junk"),
]


@given(st.lists(st.sampled_from(PIECES)), LINES)
def test_any_patch_is_applied_or_refused_with_a_reason(pieces, lines):
    try:
        for change in parse("\n".join(pieces)):
            assert change.source or change.target
            apply_hunks("\n".join(lines), change, "f")
    except ToolError as error:
        assert "`patch`" in str(error) or "Hunk" in str(error)


def test_what_git_writes_is_applied_as_git_would(client):
    patch = client.sh(
        r"""
        git init -q; git config user.name t; git config user.email t@example.com
        seq 40 > long; seq 100 130 > old; echo x > gone; echo x > tool; printf 'a\nb' > 'é b'
        printf '\357\273\277a\r\nb\r\n' > windows; printf 'a\r\n' > unix
        git add -A; git commit -qm one
        sed -i '2d; 30s/$/!/' long; mkdir d; mv old d/new; echo 131 >> d/new; rm gone; chmod +x tool
        printf 'a\nb\n' > 'é b'; printf '\357\273\277c\r\nb\r\n' > windows; echo a > unix; : > empty
        git add -A; git commit -qm two; git tag two; git format-patch -1 --stdout
        git reset -q --hard HEAD~
        """,
        raw=True,
    )
    files = client.call("file:patch", patch=patch)["files"]
    assert {"path": "gone", "change": "deleted"} in files
    assert client.sh("git add -A; git diff --cached two") == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (BOM + b"a\r\nb\r\n", BOM + b"c\r\nd\r\nb\r\n"),
        (b"a\rb", b"c\rd\rb"),
        ("\ufeffa\nb\n".encode("utf-16-le"), "\ufeffc\nd\nb\n".encode("utf-16-le")),
        (b"\xe9\n\na \nb\n", b"\xe9\n\nc\nd\nb\n"),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_file_stays_as_it_was_saved(client, disk, old, new, end):
    for head in "--- f\n+++ f\n@@ -1,9 +1,1 @@\n", "*** Update File: f\n":  # the counts are wrong
        disk["f"] = old
        client.call("file:patch", patch=f"{head}-a\n+c\n+d\n b\n".replace("\n", end))
        assert disk["f"] == new


def test_openais_form_adds_moves_and_deletes(client, disk):
    disk["a.py"] = b"class A:\n  def f():\n    pass\nclass B:\n  def f():\n    pass\n"
    disk["binary"] = b"\0\xff"
    client.sh("chmod 700 a.py")
    patch = (
        "*** Begin Patch\n*** Update File: a.py\n*** Move to: src/b.py\n"
        "@@ class B:\n@@ def f():\n-    pass\n+    return 1\n@@\n+end\n*** End of File\n\n"
        "*** Delete File: binary\n*** Add File: new\n+one\n*** End Patch\n"
    )
    changes = [tuple(file.values()) for file in client.call("file:patch", patch=patch)["files"]]
    assert changes == [
        *[("a.py", "deleted"), ("src/b.py", "added"), ("binary", "deleted"), ("new", "added")]
    ]
    assert disk["src/b.py"].endswith(b"pass\nclass B:\n  def f():\n    return 1\nend\n")
    assert client.sh("cat new; ls -A; stat -c %a src/b.py") == "one\nnew\nsrc\n700\n"


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("*** Update File: c\n-threes\n+3", "1: three"),
        ("*** Update File: c\n-three\nthree", "Line 10"),
        ("*** Update File: missing\n+x", "There is no"),
        ("*** Add File: c\n+x", "exists"),
        ("*** Add File: locked/x\n+x", "Permission denied"),
        ("*** Add File: d/x\n+x\n*** Add File: d\n+x", "directory"),  # once others are in place
        ("*** Add File: b/c/x\n+x\n*** Add File: b/c\n+x", "directory"),  # where a file was
        ("*** Delete File: link", "symbolic link"),
    ],
)
def test_a_patch_that_fails_changes_nothing(client, last, cause):
    client.sh("echo one > a; echo two > b; echo three > c; mkdir -m 500 locked; ln -s c link")
    before = client.sh(look := "(find; grep -r '' .) | sort")
    start = "*** Begin Patch\n*** Update File: a\n-one\n+1\n*** Delete File: b\n*** Add File: n\n+n"
    assert cause in client.error("file:patch", patch=f"{start}\n{last}\n*** End Patch").message
    assert client.sh(look) == before


def test_a_doubtful_patch_is_refused():
    for patch, cause in [
        ("--- f\n+++ f\n@@\n-a\n+b", "several places"),
        ("*** Begin Patch\n*** Update File: f\n-a", "cut off"),
        ("-a\n+b", "names no file"),
        ("diff --git a/f b/f\nBinary files a/f and b/f differ", "binary"),
    ]:
        with pytest.raises(ToolError, match=cause):
            patched("a\na\n", patch)


@pytest.mark.parametrize(
    "patch",
    [
        "--- a/f\n+++ b/f\n@@ -1,4 +1,4 @@\n-a\n+b\n c\n-d\n+e\n f\n",
        "diff --git a/f b/f\nindex 1..2 100644\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n",
        "diff --git a/f b/f\nnew file mode 100644\nindex 0..2\n--- /dev/null\n+++ b/f\n"
        "@@ -0,0 +1,2 @@\n+a\n+b\n",
    ],
)
def test_a_diff_that_was_cut_off_is_refused(patch):
    lines = patch.splitlines(keepends=True)
    assert parse(patch)
    for count in range(3, len(lines)):
        with pytest.raises(ToolError, match="cut off"):
            parse("".join(lines[:count]))


def test_a_last_empty_line_that_lost_its_space_is_no_cut():
    assert patched("a\n\nc\n", "--- f\n+++ f\n@@ -1,2 +1,2 @@\n-a\n+b\n\n") == "b\n\nc\n"


def test_copies_and_what_diff_writes_of_two_folders(client):
    patch = client.sh(
        "mkdir a b; echo 1 | tee a/gone gone b/new > /dev/null; diff -ruN a b; rm -r a b; seq 3 > f"
    )
    patch += "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-1\n+0\ndiff --git a/f b/g\ncopy from f\ncopy to g\n"
    client.call("file:patch", patch=patch)
    assert client.sh("ls; head -qn1 f g") == "f\ng\nnew\n0\n1\n"
