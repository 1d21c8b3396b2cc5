"""Backends with and without the hooks for checkpoints."""

from msgspec import Struct

from sandbox.server.backends import Backend, ToolError, tool


class SavedNotes(Struct):
    text: str
    raw: bytes


class Notes(Backend):
    """Keeps a text. Its hooks fail for a text that asks them to."""

    name = "notes"
    opened = cleaned = 0

    class Options(Struct):
        prefix: str = ""

    async def initialize(self, worker_id, config, options):
        Notes.opened += 1
        return {"text": "", "prefix": options.prefix}

    async def cleanup(self, worker_id, session_info):
        Notes.cleaned += 1

    def checkpoint(self, worker_id, session_info, not_saved):
        if session_info["text"] == "refuse to save":
            raise ToolError("The pen is dry.")
        if session_info["text"] == "crash":
            raise RuntimeError("a private detail")
        not_saved.append("the ink")
        return SavedNotes(session_info["text"], b"\xff")

    async def restore(self, worker_id, session_info, state: SavedNotes):
        if state.text == "refuse to restore":
            raise ToolError("The page is torn.")
        assert state.raw == b"\xff"
        session_info["text"] = state.text

    @tool("notes:write")
    async def write(self, text: str, times: int = 1, *, session_info):
        session_info["text"] = text * times

    @tool("notes:read")
    async def read(self, session_info):
        return session_info["prefix"] + session_info["text"]


class Hookless(Backend):
    name = "hookless"

    async def initialize(self, worker_id, config):
        return {}

    restore = "an attribute that only has a hook's name"

    @tool("hookless:count")
    async def checkpoint(self):
        return {"opened": Notes.opened, "cleaned": Notes.cleaned}
