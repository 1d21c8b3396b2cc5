"""The JavaScript client in Node, against a real gateway."""

import re
import subprocess

import pytest

from schemas import errors
from tests.gateway.console.node import TYPESCRIPT, Node
from tests.harness import ROOT
from tests.rigs import needs, npm

ODD_TOKEN = "a token+with/odd=characters&more(%41)"


@pytest.fixture(scope="module")
def config():
    tokens = {
        "single": {"token": "the-token-with-one-session", "max_sessions": 1},
        "odd": {"token": ODD_TOKEN, "tools": ["file:*"]},
    }
    return {"server": {"tokens": tokens}, "resources": {"bash": {}, "file": {}}}


@pytest.fixture(params=["ws", "builtin"])
def node(request, gateway, tmp_path):
    return Node(gateway, tmp_path, request.param)


@pytest.fixture
def ws_node(gateway, tmp_path):
    return Node(gateway, tmp_path)


def test_a_reset_that_keeps_the_network_keeps_the_other_options(ws_node):
    ws_node.run("""
        const network = { mode: "allowlist", allow: ["a.example"] };
        const session = await open({ env: { A: "1" }, network });
        await session.call("session:network", { mode: "none" });
        await session.call("session:reset", { keep_network: true });
        assert.equal((await session.call("session:network")).mode, "none");
        assert.equal((await session.call("bash:run", { command: "echo $A" })).stdout, "1\\n");
        await session.close();
    """)


def test_calls_overlap_and_stream(node):
    node.run("""
        const session = await open({ label: "a label + more" });
        const command = "until [ -e go ]; do sleep .01; done; echo é; echo no >&2; (exit 3)";
        const slow = session.stream("bash:run", { command });
        await session.call("file:write", { path: "go", content: "" });
        const seen = { stdout: "", stderr: "" };
        for await (const { type, data } of slow) seen[type] += data;
        assert.deepEqual(seen, { stdout: "é\\n", stderr: "no\\n" });
        assert.equal((await slow.result).exit_code, 3);
        const { sessions } = await session.call("session:list");
        assert.equal(sessions.find(({ id }) => id === session.info.id).label, "a label + more");
        await session.close();
        assert.equal(await session.closed, null);
    """)


@pytest.mark.parametrize(
    "leave",
    [
        "for await (const _ of session.stream('bash:run', params)) break;",
        """const stop = new AbortController();
           const options = { signal: stop.signal, onEvent: () => stop.abort("enough") };
           await assert.rejects(session.call("bash:run", params, options),
               (error) => error instanceof towline.Cancelled && error.cause === "enough");""",
        """const onEvent = () => { throw new RangeError(); };
           await assert.rejects(session.call("bash:run", params, { onEvent }), RangeError);""",
    ],
    ids=["break", "signal", "throw"],
)
def test_leaving_a_call_cancels_it_on_the_gateway(ws_node, leave):
    ws_node.run(f"""
        const session = await open();
        const params = {{ command: "echo started; sleep 600" }};
        {leave}
        const after = await session.call("bash:run", {{ command: "echo free" }});
        assert.equal(after.stdout, "free\\n");
        await session.close();
    """)


def test_no_token_is_put_in_the_url(ws_node):
    ws_node.run(f"""
        class Noting extends WebSocket {{
            constructor(address, protocols) {{
                assert.doesNotMatch(address, /token/);
                super(address, protocols);
            }}
        }}
        await (await open({{ token: "{ODD_TOKEN}", WebSocket: Noting }})).close();
    """)


def test_errors_have_types_and_leave_the_session_working(node):
    node.run(f"""
        const session = await open({{ token: "{ODD_TOKEN}" }});
        let deep = [];
        for (let level = 0; level < 2000; level++) deep = [deep];
        for (const [type, method, params] of [
            ["UnknownTool", "file:raed", {{}}],
            ["InvalidParams", "file:read", {{ path: 7 }}],
            ["InvalidParams", "file:read", {{ path: deep }}],
            ["InvalidParams", "file:list", {{ depth: Infinity }}],
            ["RpcError", "file:read", {{ path: "😀".slice(0, 1) }}],
            ["ToolError", "file:read", {{ path: "missing" }}],
            ["NotPermitted", "bash:run", {{ command: "true" }}],
        ]) await assert.rejects(session.call(method, params), towline[type]);
        await assert.rejects(session.call("file:read", {{ path: 1n }}), TypeError);
        await assert.rejects(session.call("file:list", {{}}, {{ signal: AbortSignal.abort() }}),
            towline.Cancelled);
        await assert.rejects(async () => {{ for await (const _ of session.stream("nope")); }},
            {{ name: "UnknownTool", code: -32601 }});
        assert.deepEqual((await session.call("file:list")).entries, []);
        await session.close();
        await assert.rejects(session.call("file:list"), towline.ConnectionLost);
    """)


def test_error_classes_match_the_gateway(ws_node):
    printed = ws_node.run("""
        for (const type of Object.values(towline))
            if (type.prototype instanceof towline.RpcError)
                console.log(type.name, new type().code, Object.getPrototypeOf(type).name);
    """)
    expected = {
        f"{name} {error.code} {error.__base__.__name__}"
        for name, error in vars(errors).items()
        if hasattr(error, "code") and error is not errors.ParseError  # the client sends only JSON
    }
    assert set(printed.splitlines()) == expected


def test_files_go_up_and_down_unchanged(node):
    node.run("""
        const { randomBytes } = await import("node:crypto");
        const session = await open();
        for (const size of [5_000_001, 512 * 1024, 1, 0]) {
            const bytes = randomBytes(size + 2).subarray(1, -1);
            let sent;
            const written = await session.upload("a/b", bytes, { onProgress: (n) => (sent = n) });
            assert.deepEqual([written.size, sent], [size, size]);
            assert.ok(bytes.equals(await session.download("a/b")));
        }
        await session.upload("text", "naïve\\r\\n");
        assert.equal(new TextDecoder().decode(await session.download("text")), "naïve\\r\\n");
        await assert.rejects(session.upload("text", { not: "bytes" }), TypeError);
        await assert.rejects(session.upload("text/below", randomBytes(3e6)), towline.ToolError);
        await assert.rejects(session.download("missing"), towline.ToolError);
        await session.close();
    """)


def test_base64_needs_neither_buffer_nor_a_new_browser(ws_node):
    ws_node.run("""
        const bytes = Uint8Array.from({ length: 200_000 }, (_, n) => n * 7);
        const expected = Buffer.from(bytes).toString("base64");
        delete Uint8Array.prototype.toBase64, delete Uint8Array.fromBase64;
        globalThis.Buffer = undefined;
        assert.ok(towline.toBase64(bytes) === expected);
        assert.ok(towline.fromBase64(expected).join() === bytes.join());
    """)


FLOOD = """
    const session = await open({ maxUnread: 20e6 });
    const flood = session.stream("bash:run", { command: "yes xxxxxxxxx | head -c 30000000" });
"""


def test_a_slow_loop_slows_the_producer_and_may_still_call(ws_node):
    ws_node.run(f"""{FLOOD}
        let size = 0;
        for await (const {{ data }} of flood) {{
            if (!size) {{
                await sleep(700);
                await session.call("session:info");
            }}
            size += data.length;
        }}
        assert.equal(size, 30_000_000);
        await session.close();
    """)


def test_unread_events_are_bounded(ws_node):
    ws_node.run(f"""{FLOOD}
        await assert.rejects(flood.result, {{ name: "OverLimit", message: /maxUnread/ }});
        await session.close();
    """)


def test_a_refusal_says_what_the_platform_knows(node):
    status = node.run("""
        const error = await open({ token: "wrong-secret" }).catch((error) => error);
        assert.ok(error instanceof towline.ConnectionFailed, error);
        assert.doesNotMatch(error.message, /wrong-secret/);
        console.log(error.status);
    """)
    assert status.strip() == {"ws": "401", "builtin": "undefined"}[node.implementation]


def test_it_waits_for_room(node):
    node.run("""
        const single = { token: "the-token-with-one-session" };
        const first = await open(single);
        const refusal = { name: "ConnectionFailed", status: 429, message: /max_sessions/ };
        await assert.rejects(open({ ...single, retryFor: 0 }), refusal);
        const signal = AbortSignal.timeout(100);
        await assert.rejects(open({ ...single, signal }), towline.Cancelled);
        setTimeout(() => first.close(), 300);
        await (await open(single)).close();
    """)


def test_a_guest_is_told_when_the_session_ends(node):
    node.run("""
        const link = `${url.replace("ws", "http")}/?token=${token}`;
        const owner = await open({ token: undefined }, link);
        const { ticket } = await owner.call("ticket:create", { watch: owner.info.id });
        const viewer = await open({ token: ticket });
        const guest = await open({ join: owner.info.id });
        assert.deepEqual([viewer.info.read_only, guest.info.id], [true, owner.info.id]);
        const watching = viewer.stream("session:watch");
        await owner.close();
        await assert.rejects(watching.result, towline.TowlineError);
        assert.match((await guest.closed).message, /session has ended/);
    """)


def test_the_manuals_examples_print_what_they_say(gateway, ws_node, tmp_path):
    blocks = re.findall(r"```js\n(.*?)```", (ROOT / "docs/javascript.md").read_text(), re.DOTALL)
    script = "".join(blocks).replace(":8765", f":{gateway.port}")
    (tmp_path / "manual.mjs").write_text(script.replace('"towline-client"', '"./towline.mjs"'))
    printed = ws_node.run('process.env.TOWLINE_TOKEN = token; await import("./manual.mjs");')
    assert printed.splitlines() == re.findall(r"; // (.*)", script)


def test_declarations_check_and_name_every_export(gateway, ws_node, tmp_path):
    declarations = gateway.get("/towline.d.ts")[1]
    declared = re.findall(r"^export (?:class|function) (\w+)", declarations, re.MULTILINE)
    assert sorted(declared) == ws_node.run("console.log(...Object.keys(towline))").split()

    (tmp_path / "towline.d.ts").write_text(declarations)
    (tmp_path / "usage.ts").write_text((ROOT / "tests/gateway/console/usage.ts").read_text())
    needs.program("node", "nodejs")
    modules = npm.install(TYPESCRIPT) / "node_modules"
    options = ["--noEmit", "--strict", "--target", "es2022", "--module", "es2022"]
    checked = subprocess.run(
        [modules / ".bin/tsc", *options, "usage.ts"], cwd=tmp_path, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
