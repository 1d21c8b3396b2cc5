"""MCP's own conformance suite, for all that we advertise: tools, in both eras of the protocol.

The suite's tools come from an MCP server named `test`, so each result crosses the gateway twice.
"""

import json
import subprocess
from pathlib import Path

import playwright
import pytest

from tests.harness import TOKEN
from tests.rigs import npm
from tests.sandbox.mcp.servers import notes, wait_for_tools

pytestmark = pytest.mark.slow

PACKAGE, VERSION = "@modelcontextprotocol/conformance", "0.2.0-alpha.12"
#: The suite needs Node 22, and Debian's is 20.
NODE = Path(playwright.__file__).parent / "driver/node"
CALLS = "simple-text", "image", "audio", "embedded-resource", "mixed-content", "error"
COMMON = [
    *("tools-list", "tools-call-with-progress", *(f"tools-call-{kind}" for kind in CALLS)),
    *("server-sse-multiple-streams", "dns-rebinding-protection"),
]
SCENARIOS = {
    "2025-11-25": ["server-initialize", "server-session-lifecycle", "ping", *COMMON],
    "2026-07-28": ["server-stateless", "http-header-validation", "caching", *COMMON],
}
#: Checks of what we don't advertise.
NOT_OFFERED = set()


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}, "test": notes(scope="shared")}}


@pytest.mark.parametrize(
    ("revision", "scenario"), [(key, name) for key, names in SCENARIOS.items() for name in names]
)
def test_scenario(gateway, tmp_path, revision, scenario):
    wait_for_tools(gateway, "test:trigger_tool_change")
    suite = npm.install(f"{PACKAGE}@{VERSION}") / "node_modules" / PACKAGE / "dist/index.js"
    named = "&name=suite" if revision == "2026-07-28" else ""
    url = f"http://127.0.0.1:{gateway.port}/mcp?token={TOKEN}{named}"
    options = ["--url", url, "--scenario", scenario, "--spec-version", revision, "-o", tmp_path]
    subprocess.run([NODE, suite, "server", *options], capture_output=True)
    [report] = tmp_path.rglob("checks.json")
    checks = [check for check in json.loads(report.read_text()) if check["id"] not in NOT_OFFERED]
    faults = [check for check in checks if check["status"] in ("FAILURE", "WARNING")]
    assert [(fault["id"], fault.get("errorMessage")) for fault in faults] == []
    assert any(check["status"] == "SUCCESS" for check in checks)
