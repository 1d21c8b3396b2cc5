"""An MCP server from the configuration, whose tools are served beside the gateway's own."""

from .backend import McpBackend

__all__ = ["McpBackend"]
