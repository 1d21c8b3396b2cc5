"""MCP hosts: the official client over each transport, and plain HTTP requests."""

import json

import httpx2
from mcp import Client, StdioServerParameters

from tests.harness import TIMEOUT, TOKEN, towline_command, towline_environment

INITIALIZE = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def over_stdio(directory, *arguments, **options):
    command, *words = towline_command("mcp", *arguments)
    env = towline_environment(directory)
    return Client(
        StdioServerParameters(command=command, args=words, env=env, cwd=directory), **options
    )


def over_http(gateway, query="", token=TOKEN, **options):
    return Client(f"http{gateway.url[2:]}/mcp?token={token}&{query}", **options)


async def text_of(host, tool, **arguments):
    return (await host.call_tool(tool, arguments)).content[0].text


class PlainHost(httpx2.Client):
    """Speaks revision 2025-11-25, with no stream of its own."""

    def __init__(self, gateway, query="", token=TOKEN):
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": "application/json, text/event-stream",
        }
        super().__init__(headers=headers, trust_env=False, timeout=TIMEOUT, verify=False)
        self.url = f"http{gateway.url[2:]}/mcp?{query}"

    def ask(self, method, params=None, **options):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}
        return self.post(self.url, json=request, **options)

    def initialize(self):
        response = self.ask("initialize", INITIALIZE)
        if response.is_success:
            self.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
            self.post(self.url, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
        return response

    def call(self, tool, **arguments):
        """Return all of the result's texts."""
        response = self.ask("tools/call", {"name": tool, "arguments": arguments})
        answer = json.loads(response.raise_for_status().text.rpartition("data: ")[2])
        return "\n".join(block["text"] for block in answer["result"]["content"])
