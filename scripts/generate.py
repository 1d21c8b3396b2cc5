"""Write docs/tools.md and schemas/openrpc.json from the default configuration's tools."""

import json
from itertools import groupby
from pathlib import Path

from gateway.cli.config_option import PACKAGED_CONFIG
from gateway.rpc.methods import METHODS
from gateway.rpc.methods.discovery import openrpc
from sandbox.config import load_config
from sandbox.server.core.json_schema import Schema, spell_type
from sandbox.server.core.loader import load_registry
from sandbox.server.core.tool import Tool

ROOT = Path(__file__).parent.parent
_INTRODUCTION = """\
# Tool reference

Made from the tools' signatures by `make generate`. `tools:list` gives the same to a model, and
[openrpc.json](../schemas/openrpc.json) has the full schemas. Times are seconds, and relative paths
start at the workspace.
"""


def generated_files() -> dict[Path, str]:
    registry = load_registry(load_config(PACKAGED_CONFIG, environ={}))
    sections = [("The gateway's own methods", list(METHODS.values()))]
    for host, entries in groupby(registry.entries, key=lambda entry: entry.host):
        sections.append((host.name if host else "Web", [entry.tool for entry in entries]))
    pages = [_INTRODUCTION]
    for title, tools in sections:
        pages += [f"## {title}\n", *map(_describe, tools)]
    document = openrpc(tool for _, tools in sections for tool in tools)
    return {
        ROOT / "docs/tools.md": "\n".join(pages),
        ROOT / "schemas/openrpc.json": json.dumps(document, indent=1, ensure_ascii=False) + "\n",
    }


def _describe(tool: Tool) -> str:
    lines = [f"### `{tool.name}`", "", tool.description, ""]
    if tool.parameters:
        lines += ["| Parameter | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += [
            _row(name, schema, name in tool.required) for name, schema in tool.parameters.items()
        ]
        lines.append("")
    if fields := tool.output_schema.get("properties"):
        lines += [f"Returns `{{{', '.join(fields)}}}`.", ""]
    return "\n".join(lines)


def _row(name: str, schema: Schema, required: bool) -> str:
    default = f"`{json.dumps(schema['default'])}`" if "default" in schema else ""
    cells = [
        f"`{name}`",
        spell_type(schema).removesuffix(" | null"),
        "required" if required else default,
        schema.get("description", "").replace("\n", " "),
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.write_text(content, encoding="utf-8")
