"""IPython's `!commands` and `%magics` in Python cells."""

import re
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.server.backends.resources.code_executor.in_box.python.on_demand.magic_syntax import (
    translate,
)


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.connect() as client:
        yield client


@pytest.mark.parametrize(
    ("code", "stdout", "value"),
    [
        ("print(1)\n!echo 2\nprint(3)", "1\n2\n3\n", None),
        ("# it's\r\n!echo a \\\r\n b\r\n4", "a b\n", "4"),
        ("x = !printf 'a\\nb\\n'\nx, x.s", "", "(['a', 'b'], 'a b')"),
        ("d = {}\nd['k'] = !echo a\nd", "", "{'k': ['a']}"),
        ("if 1: !echo a\nelse: !echo b\nfor n in 1, 2: !echo $n", "a\n1\n2\n", None),
        ("if 1 == 1: x = !echo a\nif x: y = %pwd\nx, y", "", "(['a'], '/workspace')"),
        ("x = [0]; x[0 + 0:] = !echo a\nn = 1; !echo {n}: {x[0]}", "1: a\n", None),
        ("x: list = !echo a\nx, {1: 7\n%4}, f'{x!r}'", "", "(['a'], {1: 3}, \"['a']\")"),
        (" !echo a", "a\n", None),
        ("!!echo a", "", "['a']"),
        ("for n in 1, 2:\n    !echo {n + 1} $n {n:02d}", "2 1 01\n3 2 02\n", None),
        ("def f(word):\n    !echo {word}\nf('local')", "local\n", None),
        (
            "!echo a b | awk '{print $2}'; echo {1,2} ${NO:-c} $WORKSPACE",
            "b\n1 2 c /workspace\n",
            None,
        ),
        ("""!echo '{"a":{"b":1}}' {{n}}""", '{"a":{"b":1}} {n}\n', None),
        (
            "!true\ns = '''\n!kept\n%kept'''\ns, (7\n%4), (1\n!= 2)",
            "",
            r"('\n!kept\n%kept', 3, True)",
        ),
        ("!true\n'a=!b', dict(a='=%s' % 1)", "", "('a=!b', {'a': '=1'})"),
        ("%matplotlib inline\n%config InlineBackend.figure_format = 'retina'\n1", "", "1"),
        ("%mkdir 'a b'\n%cd a b\n!pwd\n%cd -q -\n%pwd", "/workspace/a b\n" * 2, "'/workspace'"),
        ("%env A=b c\n!echo $A\n%env A", "b c\n", "'b c'"),
        ("\n# set up\n%%bash -s one\nfor w in $1 two; do echo $w; done", "one\ntwo\n", None),
        ("%%capture out\nprint(1)\n!echo 2\n3", "", None),
        ("%%html\n<h1>A</h1><p>b &amp; c</p>", "A\nb & c\n", None),
        ("%reset -f\na = [1]\n%who\n%whos", "a\na\tlist\t[1]\n", None),
        ("def f(): pass\nf??", "def f(): pass\n", None),
    ],
)
def test_magics(cells, code, stdout, value):
    result = cells.run(code)
    assert (result["error"], result["stderr"]) == (None, "")
    assert (result["stdout"], result["value"]) == (stdout, value)


@pytest.mark.parametrize(
    ("code", "printed", "value"),
    [
        ("%time t = 2\nt", "Wall time: ", "2"),
        ("t = %time 1 + 2\nt", "Wall time: ", "3"),
        ("%%time\nimport asyncio\n!true\nawait asyncio.sleep(0, 4)", "Wall time: ", "4"),
        ("t = []\n%timeit -n 3 -r2 t.append(1)\nlen(t)", "2 runs, 3 loops each", "6"),
        ("%%timeit -n1 -r1 s = 1\ns + 1", "per loop", None),
        ("%prun sorted([1])", "builtins.sorted", None),
        ("len?", "number of items", None),
        ("pip list", "Package", None),
    ],
)
def test_magics_that_report(cells, code, printed, value):
    result = cells.run(code)
    assert (result["error"], result["value"]) == (None, value)
    assert printed in result["stdout"]


@pytest.mark.parametrize(
    ("code", "name", "words", "line"),
    [
        ("x = 1\n%sql select 1", "UsageError", "no %sql", 2),
        ("%%sql\nselect 1", "UsageError", "no %%sql", 1),
        ("x = 1\n%%time\nx", "UsageError", "first line", 2),
        ("%load_ext rpy2", "UsageError", "rpy2", 1),
        ("%%bash\nexit 3", "CalledProcessError", "status 3", 1),
        ("!echo \\\n a\n1 / 0", "ZeroDivisionError", "zero", 3),
        ("%%time\nx = 1\n1 / 0", "ZeroDivisionError", "zero", 3),
        ("x = 1\n%time 1 / 0", "ZeroDivisionError", "zero", 2),
        ("!true\nif then", "SyntaxError", "line 2", 2),
    ],
)
def test_an_error_has_the_cells_own_line(cells, code, name, words, line):
    error = cells.run(code)["error"]
    assert (error["name"], words in error["message"]) == (name, True)
    assert re.findall(r'>", line (\d+)', error["traceback"])[-1] == str(line)
    assert code.split("\n")[line - 1] in error["traceback"]
    assert not re.search("__magics__|in_box", error["traceback"])


def test_a_failed_command_is_pointed_out_and_the_cell_goes_on(cells):
    result = cells.run("!exit 3\n1")
    assert (result["stderr"], result["value"]) == ("[The command exited with code 3.]\n", "1")


def test_a_command_is_interrupted_and_capturing_ends(cells):
    result = cells.run("%%capture out\nprint('held')\n!sleep 999", timeout=1)
    assert (result["stdout"], result["timed_out"], result["restarted"]) == ("", True, False)
    assert cells.run("out.show()")["stdout"] == "held\n"


def test_a_file_is_written_and_run(cells):
    cells.run("%%writefile tools/script.py\nimport sys")
    cells.run("%%writefile -a tools/script.py\ngiven = __name__, sys.argv[1:]")
    assert cells.value("%run tools/script.py -v 'a b'\ngiven") == "('__main__', ['-v', 'a b'])"


def test_a_package_can_be_imported_in_the_cell_that_installs_it(cells, tmp_path):
    with zipfile.ZipFile(tmp_path / "wheel", "w") as wheel:
        wheel.writestr("tide.py", "height = 3")
        wheel.writestr("tide-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tide\nVersion: 1")
        wheel.writestr("tide-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tide-1.dist-info/RECORD", "")
    cells.run(f"open('tide-1-py3-none-any.whl', 'wb').write({(tmp_path / 'wheel').read_bytes()})")
    assert cells.value("%pip install -q --no-index -f . tide>=1\nimport tide\ntide.height") == "3"
    assert "=1" not in cells.client.sh("ls")


def test_autoreload_updates_imported_names_and_instances(cells):
    source = "def f(): return {0}\nclass C:\n def m(self): return {0}"
    cells.run("%%writefile edited.py\n" + source.format(1))
    cells.run("%load_ext autoreload\n%autoreload 2\nfrom edited import f, C\nc = C()")
    for number in 2, 3:
        cells.run("%%writefile edited.py\n" + source.format(number))
        assert cells.value("f(), c.m()") == f"({number}, {number})"
    cells.run("%%writefile edited.py\nif")
    result = cells.run("f()")
    assert (result["value"], "could not be reloaded" in result["stderr"]) == ("3", True)


def test_the_workspace_hides_no_module_that_magics_need(gateway):
    with gateway.connect() as client:
        client.sh("echo 'raise SystemError' | tee shlex.py random.py html.py timeit.py sandbox.py")
        for code in "%timeit -n1 1", "%%html\n<p>a", "from IPython.display import HTML":
            assert client.call("code:run", code=code)["error"] is None


PIECES = ["!a", "%a", "x", "=", " ", "\n", "\\\n", "'", '"', "'''", '"""', "(", ")", "#", "?", "1"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_translation_keeps_valid_python_and_the_count_of_lines(code):
    assert translate(code).count("\n") == code.count("\n")
    try:
        compile(code, "", "exec")
    except (SyntaxError, SyntaxWarning):
        return
    assert translate(code) == code
