"""Running JavaScript in Node, with the client that a gateway serves."""

import json
import subprocess

from tests.harness import TIMEOUT
from tests.rigs import needs, npm

WS = "ws@8.23.4"
TYPESCRIPT = "typescript@7.1.2"

#: Every script starts with the client's exports, `assert`, and `open()` for a session.
PRELUDE = """
import assert from "node:assert/strict";
import {{ setTimeout as sleep }} from "node:timers/promises";
import * as towline from "./towline.mjs";
const {{ url, token }} = {given};
const WebSocket = {implementation};
const open = (options = {{}}, at = url) => towline.connect(at, {{ token, WebSocket, ...options }});
const until = async (condition) => {{ while (!(await condition())) await sleep(10); }};
"""


class Node:
    """`implementation` is `ws`, the package, or `builtin`, which has a browser's limits."""

    def __init__(self, gateway, directory, implementation="ws"):
        self.gateway, self.directory, self.implementation = gateway, directory, implementation
        (directory / "towline.mjs").write_text(gateway.get("/towline.js")[1])
        (directory / "node_modules").symlink_to(npm.install(WS) / "node_modules")

    def start(self, script, url=None):
        builtin = self.implementation == "builtin"
        prelude = PRELUDE.format(
            given=json.dumps({"url": url or self.gateway.url, "token": self.gateway.token}),
            implementation="undefined" if builtin else '(await import("ws")).default',
        )
        (self.directory / "script.mjs").write_text(prelude + script)
        flags = ["--experimental-websocket", "--no-warnings"] if builtin else []
        return subprocess.Popen(
            [needs.program("node", "nodejs"), *flags, "script.mjs"],
            cwd=self.directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, script, url=None):
        return finish(self.start(script, url))


def finish(process, timeout=TIMEOUT):
    """Return a script's output. It must end by itself: a timer or socket left behind fails it."""
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    return stdout
