import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import run_gateway, wait_for

TREE = """
mkdir -p src/deep .git node_modules/x env
touch env/pyvenv.cfg
for f in a.py b.js src/c.py src/deep/d.ts .hidden .git/e node_modules/x/f.js env/g.py; do
    echo needle > $f
done
ln -s .. src/up; mkfifo pipe; printf 'needle\\0' > binary
"""


def names(client, **params):
    return [entry["name"] for entry in client.call("file:list", **params)["entries"]]


def places(client, pattern, **params):
    found = client.call("file:search", pattern=pattern, **params)
    return [(match["path"], match["line"]) for match in found["matches"]]


def test_a_listing_describes_each_entry(client):
    client.sh("mkdir d; printf abc > f; touch -d @1000 f; ln -s gone l; mkfifo p; touch $'z\\xff'")
    listing = client.call("file:list")
    d, f, link, p, z = listing["entries"]
    assert (listing["path"], listing["truncated"]) == ("/workspace", False)
    assert f == {"name": "f", "type": "file", "size": 3, "modified": 1000}
    assert (d["type"], link["type"], p["type"]) == ("directory", "symlink", "other")
    assert (link["target"], z["name"]) == ("gone", "z\ufffd")
    assert "Not a directory" in client.error("file:list", path="f").message
    assert "No such file" in client.error("file:list", path="gone").message


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"path": "src", "depth": 5}, ["c.py", "deep", "deep/d.ts", "up"]),
        ({"glob": "*.py"}, ["a.py", "src/c.py"]),
        ({"glob": "./*.py"}, ["a.py"]),
        ({"glob": "src/**/*.{py,ts}"}, ["src/c.py", "src/deep/d.ts"]),
        ({"glob": "[!a].??", "depth": 1}, ["b.js"]),
        ({"glob": "*.js", "path": "node_modules"}, ["x/f.js"]),
    ],
)
def test_depth_and_glob(client, params, expected):
    client.sh(TREE)
    assert names(client, **params) == expected


def test_a_long_listing_is_paged_within_frames(client):
    client.sh("for n in {1000..2499}; do : > $n$(printf '\\1%.0s' {1..200}); done")
    seen, truncated = [], True
    while truncated:
        listing = client.call("file:list", offset=len(seen), limit=10**6)
        seen += [int(entry["name"][:4]) for entry in listing["entries"]]
        truncated = listing["truncated"]
    assert seen == list(range(1000, 2500))


def test_a_search_says_which_directories_it_left_out(client):
    client.sh(TREE + "mkdir -m 0 locked")
    found = client.call("file:search", pattern="needle")
    paths = [match["path"] for match in found["matches"]]
    assert paths == [".hidden", "a.py", "b.js", "src/c.py", "src/deep/d.ts"]
    assert found["skipped"] == [{"path": "locked", "reason": "Permission denied"}]
    nothing = client.call("file:search", pattern="haystack")
    assert {item["path"]: item["reason"] for item in nothing["skipped"]} == {
        ".git": "generated",
        "env": "generated",
        "node_modules": "generated",
        "locked": "Permission denied",
    }
    assert places(client, "needle", path="node_modules") == [("node_modules/x/f.js", 1)]
    assert places(client, "needle", glob="*.ts") == [("src/deep/d.ts", 1)]
    assert "not text" in client.error("file:search", pattern="needle", path="binary").message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_search_is_the_same_however_the_file_was_saved(client, disk, encoding, newline):
    disk["a"] = newline.join(["café", "", "x café", "café"]).encode(encoding)
    assert places(client, "^café$") == [("a", 1), ("a", 4)]
    assert places(client, "^$") == [("a", 2)]
    assert places(client, "CAFÉ", ignore_case=True) == [("a", 1), ("a", 3), ("a", 4)]


def test_patterns(client, disk):
    disk["a"] = "f(x)\nfx é\n".encode("cp1252")
    assert places(client, "f(x)") == [("a", 2)]
    assert places(client, "f(x)", literal=True) == [("a", 1)]
    assert "`encoding`" in client.call("file:search", pattern="é")["skipped"][0]["reason"]
    assert places(client, "é", encoding="cp1252") == [("a", 2)]
    failure = client.error("file:search", pattern="f(")
    assert (failure.code, "`literal`" in failure.message) == (-32602, True)
    assert client.error("file:search", pattern="f", glob="[z-a]").code == -32602


def test_large_files_and_results(client):
    client.sh("seq 300000 > a; { seq 900000 | tr -d '\\n'; echo needle; } > b")
    assert places(client, "299999", path="a") == [("a", 299_999)]
    (match,) = client.call("file:search", pattern="needle")["matches"]
    assert (match["column"], len(match["text"])) == (5_288_896, 400)
    assert match["text"].endswith("900000needle")
    assert client.call("file:search", pattern=r"\d", limit=10**6)["truncated"]


def test_a_pattern_that_never_ends_wedges_nothing(tmp_path):
    config = {"resources": {"bash": {}, "file": {"config": {"timeout": 3}}}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:

        def forks():
            return int(client.sh("grep -lx python3 /proc/[0-9]*/comm | wc -l")) - 1

        client.sh("printf 'a%.0s' {1..80} > a; echo b >> a")
        search = client.start("file:search", pattern="(a+)+$")
        wait_for(forks)
        client.call("call:cancel", id=search)
        assert client.failure(search).code == -32800
        wait_for(lambda: not forks())

        failure = client.error("file:search", pattern="(a+)+$")
        assert (failure.code, "nested repeats" in failure.message) == (-32002, True)
        wait_for(lambda: not forks())


@pytest.mark.parametrize(
    ("params", "advice"),
    [
        ({"pattern": "a\nb", "literal": True}, "one line"),
        ({"pattern": r"a\nb"}, "one line"),
        ({"pattern": r"a\|b"}, "not grep's"),
        ({"pattern": "[[:alpha:]]"}, "not grep's"),
        ({"pattern": "a", "glob": "/workspace/*.py"}, "No name matches"),
        ({"pattern": "a", "glob": "!*.js"}, "No name matches"),
        ({"pattern": r"z[^\n]*\\n", "glob": "*.py"}, None),
        ({"pattern": "z", "glob": "*.js", "path": "a.py"}, None),
    ],
)
def test_an_empty_search_names_a_likely_mistake(client, disk, params, advice):
    disk["a.py"] = b"a\nb\n"
    found = client.call("file:search", **params)
    assert found["matches"] == []
    assert advice in found["note"] if advice else found["note"] is None


def test_an_empty_listing_explains_its_glob(client):
    client.sh(TREE)
    assert "No name matches" in client.call("file:list", glob="deep/*")["note"]
    assert client.call("file:list", glob="**/deep/*")["note"] is None


def test_tagged_caches_are_left_out(client):
    client.sh("mkdir target; echo needle | tee a target/b target/CACHEDIR.TAG")
    assert places(client, "needle") == [("a", 1)]


@pytest.mark.parametrize("pattern", [".*needle.*", "(?i).*?NEEDLE"])
def test_a_leading_wildcard_costs_nothing_on_a_minified_file(client, pattern):
    client.sh("{ seq 900000 | tr -d '\\n'; echo; echo needle; } > a")
    assert places(client, pattern) == [("a", 2)]


def test_a_search_finds_what_trying_every_line_would(client):
    atoms = ["a", "K", "s", "i", "é", "ab", ".", r"\b", "$", "[aK]", "(?i:k)", "(?!a)", "(?<=b)"]
    patterns = st.recursive(
        st.sampled_from(atoms),
        lambda inner: st.builds(
            str.format,
            st.sampled_from(["{}{}", "{}|{}", "({}|){}", "({})?{}", "({})+{}", "(?:{}){{0}}{}"]),
            inner,
            inner,
        ),
        max_leaves=4,
    )

    @settings(max_examples=300)
    @given(patterns, st.text("abkKsiéÉ\u212a\u017f\u0130 ", min_size=1, max_size=6), st.booleans())
    def check(pattern, line, ignore_case):
        client.call("file:write", path="a", content=line)
        expected = re.search(pattern, line, re.IGNORECASE if ignore_case else 0)
        assert bool(places(client, pattern, ignore_case=ignore_case)) == bool(expected)

    check()


def test_what_git_ignores_comes_last_or_is_left_out_on_request(client, disk):
    disk[".gitignore"] = b"\xef\xbb\xbfbuild/\r\n*.log\r\n"
    client.sh("mkdir build src; echo needle | tee a.log build/b src/c src/d.log")
    found = client.call("file:search", pattern="needle")["matches"]
    assert [(match["path"], match.get("ignored")) for match in found] == [
        ("src/c", None),
        ("a.log", True),
        ("build/b", True),
        ("src/d.log", True),
    ]
    found = client.call("file:search", pattern="needle", skip_ignored=True)
    assert [match["path"] for match in found["matches"]] == ["src/c"]
    assert found["skipped"] == [
        {"path": path, "reason": ".gitignore"} for path in ("a.log", "build", "src/d.log")
    ]
    assert names(client, path="src", skip_ignored=True) == ["c"]
    assert names(client, path="build", skip_ignored=True) == ["b"]


def test_the_names_that_are_ignored_are_those_that_git_ignores(client):
    client.sh(
        "git init -q; mkdir -p a/b/a b/ab; git init -q nested;"
        "touch ab a.c '#a' 'a ' '{a,b}' a/a a/a.c a/b/b a/b/a/ab b/a b/ab/a.c nested/a"
    )
    part = st.sampled_from(
        ["a", "b", "*", "**", "a*", "a**", "?", "a?", "*.c", "[ab]", "a[!x]", "[z-a]", "{a,b}"]
    )
    glob = st.builds(
        "{}{}{}".format,
        st.sampled_from(["", "", "!", "/", "!/", "#", r"\#"]),
        st.lists(part, min_size=1, max_size=3).map("/".join).filter(lambda g: "a**/" not in g),
        st.sampled_from(["", "", "/", " ", r"\ "]),
    )
    rules = st.lists(glob, max_size=4).map("\n".join)

    @settings(max_examples=150)
    @given(rules, rules)
    def check(outer, inner):
        client.call("file:write", path=".gitignore", content=outer)
        client.call("file:write", path="a/.gitignore", content=inner)
        listed = client.sh("git ls-files -oz --exclude-standard").split("\0")[:-1]
        entries = client.call("file:list", depth=9)["entries"]
        kept = {e["name"] for e in entries if e["type"] == "file" and not e.get("ignored")}
        assert kept == {name.replace("nested/", "nested/a") for name in listed}

    check()


def test_an_accent_is_found_in_either_form(client, disk):
    disk["cafe\u0301"] = "café!\ncafe\u0301!\ncafe!\n".encode()
    assert [line for _, line in places(client, "CAFÉ!", ignore_case=True, glob="*é")] == [1, 2]
    for pattern in "f[èé]!", "(?<=é)!":
        assert [line for _, line in places(client, pattern)] == [1]


def test_a_search_gives_each_line_of_context_once(client):
    client.sh("seq 20000 | sed 's/$/\\r/' > n")
    found = client.call("file:search", pattern="^(1|2|5|20000)$", context=2)["matches"]
    assert [(match.get("before"), match["text"], match.get("after")) for match in found] == [
        (None, "1", None),
        (None, "2", ["3", "4"]),
        (None, "5", ["6", "7"]),
        (["19998", "19999"], "20000", None),
    ]
