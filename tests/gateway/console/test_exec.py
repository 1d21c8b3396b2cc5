"""`exec` and the box's options, in the JavaScript client."""

from tests.gateway.console.node import Node


def test_in_node(gateway, tmp_path):
    Node(gateway, tmp_path).run("""
        const session = await open({ cwd: "/testbed", env: { A: "1" } });
        const text = (bytes) => Buffer.from(bytes).toString();
        await session.call("session:reset");
        const done = await session.exec("echo $PWD $A $B; echo é >&2; exit 3", { env: { B: "2" } });
        assert.deepEqual([text(done.stdout), text(done.stderr)], ["/testbed 1 2\\n", "é\\n"]);
        assert.equal(done.exit_code, 3);

        const stdin = (await import("node:crypto")).randomBytes(5e6);
        assert.ok(stdin.equals((await session.exec(["cat"], { stdin })).stdout));
        const start = await session.exec(["head", "-c", "9"], { stdin, maxOutput: 4 });
        assert.ok(start.truncated && stdin.subarray(0, 4).equals(start.stdout));

        assert.ok((await session.exec(["sleep", "60"], { timeout: 0.05 })).timed_out);
        await assert.rejects(session.exec(["cat"], { stdin, cwd: "no" }), towline.InvalidParams);
        await assert.rejects(open({ mounts: ["absent"] }), towline.NotPermitted);
        await session.close();
    """)
