import pytest

from tests.rigs import needs


@pytest.fixture
def language():
    needs.program("node", "nodejs")
    return "javascript"


def test_values(cells):
    for code, value in [
        ("", None),
        ("const x = 1", None),
        ("x + 1 // a comment", "2"),
        ("const x = await Promise.resolve('é'); x", "'é'"),
        ("function f() { return [x] }; class A {}", None),
        (
            "({a: f(), b: new A(), c: new Map([[1, 2n]])})",
            "{ a: [ 'é' ], b: A {}, c: Map(1) { 1 => 2n } }",
        ),
        ("null", "null"),
        ("-0", "-0"),
        ("10n ** 20n", "100000000000000000000n"),
        ("Symbol('s')", "Symbol(s)"),
        ("new Promise((resolve) => setTimeout(resolve, 1, 7))", "7"),
        ("const fs = require('fs'); fs.existsSync('/workspace')", "true"),
        ("await require('util').promisify(setTimeout)(1, 8)", "8"),
        (f"'{'x' * 3_000_000}'.length", "3000000"),
    ]:
        assert cells.value(code) == value, code[:99]


def test_imports(cells):
    cells.client.sh("echo 'export default 1; export const a = 2, b = 3' > m.mjs")
    for code, value in [
        ("(await import('./m.mjs')).a", "2"),
        (
            "import one, {a,\n b as c} from './m.mjs'\n"
            "import * as m from './m.mjs';\n[one, a, c, m.b]",
            "[ 1, 2, 3, 3 ]",
        ),
        ("import 'node:os'", None),
        ("// import it\nimport{b}from'./m.mjs'\nb", "3"),
        ("import {setImmediate} from 'timers/promises'; await setImmediate(5)", "5"),
        ("`import a from 'b'; import(c)` // import('d')", "\"import a from 'b'; import(c)\""),
        ("const o = { import() { return 4 } }; o.import() + o['import']()", "8"),
        ("['to import', 'x']", "[ 'to import', 'x' ]"),
        ("import os from 'os'; ['import', 'x', \"import\", 'y'].length", "4"),
    ]:
        assert cells.value(code) == value, code


def test_a_package_installed_later_is_found(cells):
    cells.client.sh("mkdir node_modules")
    assert "Cannot find" in cells.run("require('late')")["error"]["message"]
    assert "Cannot find" in cells.run("await import('later')")["error"]["message"]
    cells.client.sh("""for name in late later; do mkdir node_modules/$name; cd $_
        echo '{"main": "lib.js"}' > package.json; echo 'exports.n = 5' > lib.js; cd ../..; done""")
    assert cells.value("require('late').n + (await import('later')).n") == "10"


def test_a_global_package_can_be_required(cells):
    cells.client.sh(
        "d=$NPM_CONFIG_PREFIX/lib/node_modules/g; mkdir -p $d; echo exports.n=6 >$d/index.js"
    )
    assert cells.value("require('g').n") == "6"


def test_output_is_whole_and_in_order(cells):
    call = cells.start("""console.log('a'.repeat(1e6)); console.error('e')
        child_process.execSync('echo child', {stdio: 'inherit'}); console.log('z')""")
    assert cells.client.finish(call)["stderr"] == "e\n"
    printed = "".join(e["data"] for e in cells.client.events(call) if e["type"] == "stdout")
    assert printed == "a" * 10**6 + "\nchild\nz\n"


def test_errors(cells):
    cells.run("function f() {\n  throw new RangeError('no')\n}")
    assert cells.run("await 0; f()")["error"] == {
        "name": "RangeError",
        "message": "no",
        "traceback": "RangeError: no\n    at f (cell-1:2:9)\n    at cell-2:1:10",
    }
    assert cells.run("1\nlet x = ;")["error"]["traceback"] == (
        "SyntaxError: Unexpected token ';'\n    at cell-3:2:9"
    )
    assert cells.run("throw 5")["error"]["message"] == "5"
    assert cells.run("Promise.reject(new TypeError('t'))")["error"]["name"] == "TypeError"
    stray = cells.run("setTimeout(f); await new Promise((r) => setTimeout(r, 20))")
    assert stray["stderr"].startswith("Uncaught RangeError: no")


@pytest.mark.parametrize(
    "code",
    [
        "while (true) n++",
        "await sleep(1); while (true) n++",
        "while (true) { await 0; n++ }",
        "while (true) { await sleep(1); n++ }",
        "await new Promise(() => setTimeout(() => { while (true) n++ }))",
        "await new Promise(() => {})",
        "while (true) child_process.spawnSync('sleep', ['999'])",
    ],
)
def test_a_timeout_stops_the_code_and_keeps_the_variables(cells, code):
    cells.run("""const sleep = (ms) => new Promise((r) => setTimeout(r, ms))
        let n = 0, ticks = 0; setInterval(() => ticks++, 5)""")
    result = cells.run(code, timeout=0.3)
    assert (result["timed_out"], result["restarted"]) == (True, False)
    assert result["error"]["name"] == "Interrupted"
    assert cells.value("const [m, t] = [n, ticks]; await sleep(50); [n - m, ticks > t]") == (
        "[ 0, true ]"
    )


def test_a_cancel_keeps_the_variables(cells):
    cells.cancel_once_it_prints("let x = 1; while (true) console.log('noise')")
    result = cells.run("console.log('next'); x")
    assert (result["stdout"], result["value"]) == ("next\n", "1")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_survives_an_interrupt_in_the_middle_of_a_write(cells, stream):
    stuck = f"process.{stream}._write = () => {{ for (;;); }}; process.{stream}.write('x')"
    assert cells.run(stuck, timeout=0.2)["timed_out"]
    assert cells.run(f"process.{stream}.write('next')")[stream] == "next"


def test_an_exit_is_reported(cells):
    result = cells.run("console.log('bye'); process.exit(3)")
    assert (result["stdout"], result["restarted"]) == ("bye\n", True)
    assert "code 3" in result["error"]["message"]


def test_languages_are_reset_apart(cells):
    cells.run("let x = 1")
    cells.client.call("code:run", code="x = 2")
    cells.client.call("code:reset", language="javascript")
    assert cells.run("x")["error"]["name"] == "ReferenceError"
    assert cells.client.call("code:run", code="x")["value"] == "2"


@pytest.mark.parametrize(
    ("code", "value"),
    [
        (
            "import {\n  sep, // it's {one}\n  /* or */ join as j,\n} from 'path'\nj('a', sep)",
            "'a/'",
        ),
        ("import data from './d.json' with { type: 'json' }\ndata.a", "1"),
        ("const s = `\n" + "import a from 'b'\n" * 9000 + "`; import 'os'; s.length", "162001"),
    ],
    ids=["comments", "attributes", "many in a string"],
)
def test_imports_as_people_write_them(client, language, code, value):
    client.sh("""echo '{"a": 1}' > d.json""")
    result = client.call("code:run", code=code, language=language)
    assert (result["error"], result["value"]) == (None, value)


@pytest.mark.parametrize(
    ("name", "outer", "inner", "load"),
    [
        ("js", "exports.x = require('./in ner.js').x", "exports.x = ", "require('./lib.js').x"),
        ("mjs", "export * from './in ner.mjs'", "export let x = ", "(await import('./lib.mjs')).x"),
    ],
)
def test_a_loaded_module_that_was_edited_is_pointed_out_once(cells, name, outer, inner, load):
    path = f"/workspace/in ner.{name}"
    cells.client.sh(f"cat > lib.{name}; echo '{inner}1' > '{path}'", stdin=outer)
    cells.client.sh(f"touch -d @1000 '{path}'")
    assert [cells.run(load)["stderr"] for _ in range(2)] == ["", ""]
    cells.client.sh(f"echo '{inner}2' > '{path}'")
    stale = cells.run(load)
    assert (stale["value"], f"[{path} has changed" in stale["stderr"]) == ("1", True)
    assert cells.run(load)["stderr"] == ""


def test_cells_run_on_a_node_whose_undocumented_parts_have_changed(cells):
    shim = """
    if (require("worker_threads").isMainThread) process.stdout._handle.setBlocking = undefined;
    delete require("module").globalPaths;"""
    cells.client.sh("cat > shim.js", stdin=shim)
    cells.client.sh("export NODE_OPTIONS='--require /workspace/shim.js'")
    result = cells.run("console.log('hi'); require('absent')")
    assert result["stdout"] == "hi\n"
    assert "Install it with npm" in result["error"]["message"]


def test_an_interrupt_clears_a_timer_set_before_thousands_of_others(cells):
    code = """let ticks = 0; setInterval(() => ticks++, 1)
        for (let i = 0; i < 3000; i++) clearTimeout(setTimeout(() => {}))
        require("v8").setFlagsFromString("--expose-gc")
        await new Promise(setImmediate); require("vm").runInNewContext("gc")()
        console.log("waiting"); await new Promise(() => {})"""
    cells.cancel_once_it_prints(code)
    later = "const seen = ticks; await new Promise((r) => setTimeout(r, 50)); ticks - seen"
    assert cells.value(later) == "0"
