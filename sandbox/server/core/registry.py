"""Every tool that this gateway serves, by name."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandbox.concurrency.notifier import Notifier
from sandbox.server.core.tool import Tool
from schemas.errors import ConfigError, InvalidParams, UnknownTool

if TYPE_CHECKING:
    from sandbox.server.core.backend_host import BackendHost

#: Prefixes of the gateway's own methods, and the name by which `session:open` knows the box.
RESERVED_RESOURCES = frozenset({"tools", "call", "session", "ticket", "box", "rpc"})

#: What our tools call the things that models know by other names.
_OUR_WORDS = {
    theirs: ours
    for ours, words in {
        "bash run": "bash shell terminal command cmd",
        "code run": "python javascript ipython interpreter",
        "file read": "read cat view",
        "file write": "write create",
        "file edit": "edit editor replace",
        "file list": "ls glob dir directory",
        "file search": "grep rg ripgrep",
        "visit": "fetch curl",
    }.items()
    for theirs in words.split()
}
_TYPO_RATIO = 0.6


@dataclass(frozen=True, slots=True)
class RegisteredTool:
    """A tool, with the backend behind it or the reason that an API tool can't be used."""

    tool: Tool
    host: "BackendHost | None" = None
    problem: str | None = None


class Registry:
    """The backends and tools. A backend may add and remove its tools at any time."""

    def __init__(self) -> None:
        self.entries: list[RegisteredTool] = []
        self.hosts: dict[str, BackendHost] = {}
        #: How to add each built-in that isn't configured, by its `resource:` or its tool's name.
        self.left_out: dict[str, str] = {}
        #: Counts the changes to the tools, and to which of them are available.
        self.version = 0
        self.changed = Notifier()
        self._by_name: dict[str, RegisteredTool] = {}

    def note_change(self) -> None:
        self.version += 1
        self.changed.notify()

    def add_host(self, host: "BackendHost") -> None:
        if host.name in RESERVED_RESOURCES:
            raise ConfigError(f"The resource name {host.name!r} is the gateway's own")
        if host.name in self.hosts:
            raise ConfigError(f"Two backends are named {host.name!r}")
        self.hosts[host.name] = host

    def add(self, entry: RegisteredTool) -> None:
        tool = entry.tool
        if rival := self._by_name.get(tool.alias):
            raise ConfigError(
                f"Two tools are named {tool.name!r}"
                if rival.tool.name == tool.name
                else f"{rival.tool.name!r} and {tool.name!r} are both {tool.alias!r} to model APIs"
            )
        self.entries.append(entry)
        self._by_name[tool.name] = self._by_name[tool.alias] = entry
        self.note_change()

    def remove(self, name: str) -> None:
        if entry := self._by_name.pop(name, None):
            del self._by_name[entry.tool.alias]
            self.entries.remove(entry)
            self.note_change()

    def find(self, name: str, others: Iterable[str] = ()) -> RegisteredTool:
        """Look a tool up by name or alias. `others` are further names worth suggesting."""
        if entry := self._by_name.get(name):
            return entry
        name = name[:100]
        if cure := self.left_out.get(re.sub("[:_].*", ":", name)):
            raise UnknownTool(f"No tool is named {name!r}. {cure}")
        tools = [entry.tool for entry in self.entries]
        if re.search("[:./]", name):
            names, advice = [*(tool.name for tool in tools), *others], " tools:list names them all."
        else:  # as a model spells it
            names, advice = [tool.alias for tool in tools if tool.traits["for_models"]], ""
        closest = _closest(name, names)
        suggestion = f" Did you mean {closest}?" if closest else ""
        host = self.hosts.get(name.partition(":")[0])
        if host and not host.readiness.settled.is_set():
            suggestion += f" {host.name} is still warming up, and may add tools."
        raise UnknownTool(f"No tool is named {name!r}.{suggestion}{advice}")

    def find_host(self, name: str) -> "BackendHost":
        if host := self.hosts.get(name):
            return host
        known = ", ".join(["box", *self.hosts])
        cure = self.left_out.get(f"{name}:", f"`resource` must be one of: {known}.")
        raise InvalidParams(f"No resource is named {name!r}. {cure}")


def _closest(name: str, names: list[str]) -> str | None:
    """The name that shares the most words with `name`, then the most letters, if any is near."""
    wanted = _words(name)
    if ":" not in name:
        wanted |= {ours for word in wanted for ours in _OUR_WORDS.get(word, "").split()}

    def nearness(other: str) -> tuple[float, float]:
        words = _words(other)
        shared = len(wanted & words) / len(wanted | words) if words else 0
        return shared, difflib.SequenceMatcher(None, name, other).ratio()

    closest = max(names, key=nearness, default=None)
    return closest if closest and nearness(closest) >= (0, _TYPO_RATIO) else None


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
