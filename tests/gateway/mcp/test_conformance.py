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
from tests.rigs.daemon import free_port
from tests.rigs.nginx import nginx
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
#: Checks within those that need a tool which asks for sampling, or prompts or resources.
NOT_OFFERED = (
    *("sep-2575-server-rejects-undeclared-capability", "sep-2575-missing-capability-http-400"),
    *("sep-2549-prompts-", "sep-2549-resources-"),
)
#: Some scenarios drop the URL's query, so nginx adds it.
SITE = """server {{
    listen 127.0.0.1:{port};
    location / {{
        proxy_pass http://127.0.0.1:{gateway}/mcp?{query};
        proxy_http_version 1.1;
        proxy_set_header Host $http_host;
    }}
}}"""


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}, "test": notes(scope="shared")}}


@pytest.mark.parametrize(
    ("revision", "scenario"), [(key, name) for key, names in SCENARIOS.items() for name in names]
)
def test_scenario(gateway, tmp_path, revision, scenario):
    wait_for_tools(gateway, "test:trigger_tool_change")
    suite = npm.install(f"{PACKAGE}@{VERSION}") / "node_modules" / PACKAGE / "dist/index.js"
    query = f"token={TOKEN}" + ("&name=suite" if revision == "2026-07-28" else "")
    port = free_port()
    options = ["--scenario", scenario, "--spec-version", revision, "-o", tmp_path]
    with nginx(tmp_path, SITE.format(port=port, gateway=gateway.port, query=query)):
        subprocess.run([NODE, suite, "server", "--url", f"http://127.0.0.1:{port}/", *options])
    [report] = tmp_path.rglob("checks.json")
    checks = [c for c in json.loads(report.read_text()) if not c["id"].startswith(NOT_OFFERED)]
    faults = [check for check in checks if check["status"] in ("FAILURE", "WARNING")]
    assert [(fault["id"], fault.get("errorMessage")) for fault in faults] == []
    assert any(check["status"] == "SUCCESS" for check in checks)
