import time

import pytest

from tests.harness import wait_for


def test_a_whole_result(cells):
    assert cells.run("import sys\nprint('é')\nprint('b', file=sys.stderr)\n'a' * 2") == {
        "stdout": "é\n",
        "stderr": "b\n",
        "value": "'aa'",
        "images": [],
        "error": None,
        "timed_out": False,
        "truncated": False,
        "restarted": False,
        "limit": None,
    }


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("", None),
        ("# a comment", None),
        ("x = 1", None),
        ("None", None),
        ("0", "0"),
        ("\ufeffx = 1\r\nx + 1\r\n", "2"),
        ("[name for name in dir() if name[0] != '_'], __name__", "([], '__main__')"),
        ("def f(x: int): pass\nf.__annotations__", "{'x': <class 'int'>}"),
        ("import pickle\nclass A: n = 3\npickle.loads(pickle.dumps(A())).n", "3"),
        ("import inspect\ndef f(): pass\ninspect.getsource(f)", r"'def f(): pass\n'"),
        ("import asyncio\nx = await asyncio.sleep(0, 2)\nawait asyncio.sleep(0, x + 1)", "3"),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, 4))", "4"),
        ("import multiprocessing as m\ndef f(n): return -n\nm.Pool(2).map(f, [1, 2])", "[-1, -2]"),
        ("import os\nif pid := os.fork(): os.waitpid(pid, 0)\npid > 0", "True"),
        ("import sys; sys.stdout.close(); sys.stderr = None; 1", "1"),
        pytest.param(f"len('{'x' * 3_000_000}')", "3000000", id="long"),
    ],
)
def test_values(cells, code, value):
    assert cells.value(code) == value


def test_calls_take_turns_and_each_gets_its_own_output(cells):
    calls = [cells.start(f"import os; print({n}); os.write(2, b'e{n}')") for n in range(300)]
    for n, call in enumerate(calls):
        result = cells.client.finish(call)
        assert (result["stdout"], result["stderr"]) == (f"{n}\n", f"e{n}")


def test_output_streams_before_the_code_ends(cells):
    call = cells.start("import os\nprint('a', end='')\nwhile not os.path.exists('go'): pass")
    assert cells.client.next_event(call) == {"type": "stdout", "data": "a"}
    cells.client.sh("touch go")
    assert cells.client.finish(call)["stdout"] == "a"


def test_streams_are_complete_and_results_are_cut(cells):
    call = cells.start("print('é' * 3_000_000); 'v' * 1_000_000 + 'end'")
    result = cells.client.finish(call)
    assert "".join(event["data"] for event in cells.client.events(call)) == "é" * 3_000_000 + "\n"
    assert result["truncated"] and result["value"].endswith("vend'")
    assert max(len(result["stdout"]), len(result["value"])) < 31_000
    assert f"{1_000_005 - 30_000} characters omitted" in result["value"]
    quiet = cells.start("print(1)", stream=False)
    assert (cells.client.finish(quiet)["stdout"], cells.client.events(quiet)) == ("1\n", [])


def test_child_processes_are_heard_in_order(cells):
    assert (
        cells.run("import os; print(1); os.system('echo hi'); print(2)")["stdout"] == "1\nhi\n2\n"
    )


def test_what_is_printed_between_calls_comes_with_the_next(cells):
    cells.run("import os; os.system('(until [ -e go ]; do sleep .01; done; echo late; >said) &')")
    cells.client.sh("touch go; until [ -e said ]; do sleep .01; done")
    assert cells.run("print('now')")["stdout"] == "late\nnow\n"


def test_a_traceback_shows_the_cells_alone(cells):
    cells.client.sh("echo 'raise SystemError' | tee ast.py token.py traceback.py")
    cells.run("def f():\n    raise ValueError('no')")
    error = cells.run("x = 1\nf()")["error"]
    error["traceback"] = error["traceback"].replace("    ~^^\n", "")  # from Python 3.13
    assert error == {
        "name": "ValueError",
        "message": "no",
        "traceback": "Traceback (most recent call last):\n"
        '  File "<cell 2>", line 2, in <module>\n    f()\n'
        "  File \"<cell 1>\", line 2, in f\n    raise ValueError('no')\n"
        "ValueError: no\n",
    }
    assert cells.value("x") == "1"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("input()", "EOFError"),
        ("if then", "SyntaxError"),
        ("x = 2\nyield", "SyntaxError"),
        ("import missing", "ModuleNotFoundError"),
        ("exit(3)", "SystemExit"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import asyncio\nawait asyncio.sleep(0)\n1 / 0", "ZeroDivisionError"),
        ("class E(Exception):\n  __str__ = None\nraise E", "E"),
        ("class A:\n  def __repr__(self): raise KeyError\nA()", "KeyError"),
        (r"raise OSError('\ud800\0')", "OSError"),
    ],
)
def test_errors_are_results_and_keep_the_variables(cells, code, name):
    cells.run("x = 1")
    result = cells.run(code)
    assert (result["error"]["name"], result["restarted"]) == (name, False)
    assert "towline" not in result["error"]["traceback"]
    assert "base_events" not in result["error"]["traceback"]
    assert cells.value("x") == "1"


ENDLESS = [
    "while True: pass",
    "time.sleep(999)",
    "await asyncio.sleep(999)",
    "await asyncio.sleep(0)\nwhile True: pass",
    "asyncio.run(asyncio.sleep(999))",
    "while True: os.system('sleep 999')",
    "signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass",
    "try: time.sleep(999)\nexcept BaseException: time.sleep(999)",
]


@pytest.mark.parametrize("code", ENDLESS)
def test_a_timeout_interrupts_and_keeps_the_variables(cells, code):
    cells.run("import asyncio, os, signal, time; x = 1")
    result = cells.run(f"print('before')\n{code}", timeout=0.5)
    assert (result["stdout"], result["timed_out"], result["restarted"]) == ("before\n", True, False)
    assert result["error"]["name"] == "KeyboardInterrupt"
    assert "towline" not in result["error"]["traceback"]
    assert cells.value("x") == "1"


def test_a_cancel_ends_the_calls_processes_and_spares_earlier_ones(cells):
    old = cells.value("import os, subprocess as s; s.Popen(['sleep', '999']).pid")
    cells.cancel_once_it_prints("new = s.Popen(['sleep', '999']).pid\nwhile True: print('noise')")
    result = cells.run("new")
    assert (result["stdout"], result["error"], result["restarted"]) == ("", None, False)
    wait_for(lambda: not cells.is_running(result["value"]))
    assert cells.is_running(old)


def test_a_client_that_stops_reading_costs_no_variables(cells):
    cells.run("x = 1")
    call = cells.start("while True: print('y' * 100_000)", timeout=0.5)
    time.sleep(4)  # longer than the timeout and the grace
    result = cells.client.finish(call)
    assert (result["timed_out"], result["restarted"]) == (True, False)
    assert cells.value("x") == "1"


def test_code_that_cannot_be_interrupted_is_killed(cells):
    cells.run("x = 1")
    result = cells.run("sum(range(10**15))", timeout=0.3)
    assert result["timed_out"] and result["restarted"]
    assert "ignored the interrupt" in result["error"]["message"]


@pytest.mark.parametrize(("code", "cause"), [("os._exit(1)", "code 1"), ("os.abort()", "SIGABRT")])
def test_a_crash_is_reported_once(cells, code, cause):
    result = cells.run(f"import os; x = 1; print('last words'); {code}")
    assert (result["stdout"], result["restarted"]) == ("last words\n", True)
    assert cause in result["error"]["message"]
    after = cells.run("x")
    assert (after["error"]["name"], after["restarted"]) == ("NameError", False)


def test_a_death_between_calls_is_reported_by_the_next(cells):
    pid = cells.value("import os; os.getpid()")
    cells.client.sh(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep .01; done")
    result = cells.run("1")
    assert (result["value"], result["restarted"]) == ("1", True)


@pytest.mark.parametrize(
    ("method", "params"), [("code:reset", {}), ("session:close", {"resource": "code"})]
)
def test_a_reset_forgets_variables_and_ends_processes(cells, method, params):
    pid = cells.value("import subprocess as s; open('kept', 'w'); s.Popen(['sleep', '999']).pid")
    calls = [cells.client.start(method, **params), cells.start("open('kept'); s")]
    result = [cells.client.finish(call) for call in calls][1]
    assert (result["error"]["name"], result["restarted"]) == ("NameError", False)
    wait_for(lambda: not cells.is_running(pid))


def test_the_workspace_and_exports_are_the_shells(cells):
    cells.client.sh("echo 'n = 5' > mine.py; export V=1; cd /tmp")
    assert cells.value("import mine, os; mine.n, os.environ['V']") == "(5, '1')"


def test_a_missing_interpreter_is_named(client):
    client.sh("old=$PATH; PATH=/nowhere")
    failure = client.error("code:run", code="1")
    assert (failure.code, "python3" in failure.message) == (-32003, True)
    client.sh("PATH=$old")
    assert client.call("code:run", code="1")["value"] == "1"


def test_an_imported_module_that_was_edited_is_pointed_out_once(client):
    client.sh("echo 'x = 1' > lib.py; touch -d @1000 lib.py")
    client.call("code:run", code="import lib")
    assert client.call("code:run", code="lib.x")["stderr"] == ""
    client.sh("echo 'x = 2' > lib.py")
    stale = client.call("code:run", code="import lib; lib.x")
    assert (stale["value"], "/workspace/lib.py has changed" in stale["stderr"]) == ("1", True)
    fresh = client.call("code:run", code="import importlib; importlib.reload(lib).x")
    assert (fresh["value"], fresh["stderr"]) == ("2", "")


def test_the_runners_own_modules_hide_none_of_the_workspace(cells):
    cells.client.sh("echo 'whose = 1' > sandbox.py")
    assert cells.value("import sandbox; sandbox.whose") == "1"
