"""The JavaScript client, beside the socket that it is built on."""

import json

from tests.benchmarks.measure import p50
from tests.gateway.console.node import Node, finish
from tests.harness import run_gateway

#: The two take turns, so that whatever else the machine does falls on both.
SCRIPT = """
const socket = new WebSocket(`${url}/?token=${token}`);
await new Promise((resolve) => (socket.onopen = resolve));
let id = 0;
const raw = (method, params) => new Promise((resolve) => {
    socket.onmessage = ({ data }) => {
        const frame = JSON.parse(data);
        if (frame.id === id) resolve(frame.result);
    };
    socket.send(JSON.stringify({ jsonrpc: "2.0", id: ++id, method, params }));
});
const plain = await open(), lingering = await open({ linger: 60 });
const ways = {
    raw,
    client: (method, params) => plain.call(method, params),
    lingering: (method, params) => lingering.call(method, params),
};
const taken = { raw: [], client: [], lingering: [], upload: [], download: [] };
async function time(name, work) {
    const began = performance.now();
    const result = await work();
    taken[name].push(performance.now() - began);
    return result;
}
for (let round = 0; round < 1000; round++) {
    for (const [name, call] of Object.entries(ways)) {
        const result = await time(name, () => call("bash:run", { command: "echo hi" }));
        assert.equal(result.stdout, "hi\\n");
    }
}
const bytes = (await import("node:crypto")).randomBytes(50e6);
for (let round = 0; round < 3; round++) {
    await time("upload", () => plain.upload("big", bytes));
    assert.ok(bytes.equals(await time("download", () => plain.download("big"))));
}
console.log(JSON.stringify(taken));
socket.close();
await Promise.all([plain.close(), lingering.close()]);
"""


def run(report, directory):
    with run_gateway(directory / "gateway", {"resources": {"bash": {}, "file": {}}}) as gateway:
        printed = finish(Node(gateway, directory).start(SCRIPT), timeout=300)
    ms = {name: p50(taken) for name, taken in json.loads(printed).items()}
    report("echo hi in Node, over a raw socket", ms["raw"], "ms")
    report("added by the JavaScript client", ms["client"] - ms["raw"], "ms", at_most=0.1)
    report("added by the client and by lingering", ms["lingering"] - ms["raw"], "ms")
    report("upload of 50 MB", 50_000 / ms["upload"], "MB/s")
    report("download of 50 MB", 50_000 / ms["download"], "MB/s")
