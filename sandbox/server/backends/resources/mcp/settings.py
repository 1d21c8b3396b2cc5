"""A resource's `mcp` section."""

from typing import Literal

from sandbox.server.backends import Section, Timeout


class McpSettings(Section, frozen=True):
    """How to reach an MCP server, and who shares it."""

    #: A program that speaks MCP on stdin and stdout, with its arguments.
    command: tuple[str, ...] = ()
    #: Variables for the program. It gets none of the gateway's but PATH, HOME and the like.
    env: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    #: An endpoint of streamable HTTP.
    url: str = ""
    headers: dict[str, str] = {}  # noqa: RUF012
    #: `session` gives each session a process or connection of its own, and `box` runs that process
    #: in the session's box. With `shared`, there is one for all.
    scope: Literal["session", "box", "shared"] = "session"
    #: Seconds for a call, and for the server to start.
    timeout: Timeout = 120
    start_timeout: Timeout = 60

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("`url` must start with http:// or https://")
        if self.url and (self.env or self.scope == "box"):
            raise ValueError("`env` and the scope `box` need a `command`, not a `url`")
        if self.command and self.headers:
            raise ValueError("`headers` need a `url`, not a `command`")
