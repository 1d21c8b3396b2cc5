"""Anthropic's built-in bash and text editor tools, for the SDK's asynchronous tool runner."""

import json
from abc import abstractmethod
from typing import Any

import msgspec
from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaFunctionToolResultType
from anthropic.tools import ToolError
from anthropic.types.beta import BetaToolUnionParam

from ..errors import RpcError
from ..results import render
from ..session import Session


def image_block(mime: str, data: str) -> Any:
    """A picture, as a message holds it."""
    return {"type": "image", "source": {"type": "base64", "media_type": mime, "data": data}}


class BuiltInTool(BetaAsyncBuiltinFunctionTool):
    """A tool that Anthropic defines and a session runs. Its failures are told to the model."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def call(self, input: object) -> BetaFunctionToolResultType:
        try:
            return await self._run(input)
        except (RpcError, msgspec.ValidationError) as error:
            raise ToolError(str(error)) from None

    @abstractmethod
    async def _run(self, input: object) -> BetaFunctionToolResultType: ...


class _BashInput(msgspec.Struct):
    command: str | None = None
    restart: bool | None = None


class Bash(BuiltInTool):
    """The `bash` tool, on the session's main shell."""

    def to_dict(self) -> BetaToolUnionParam:
        return {"type": "bash_20250124", "name": "bash"}

    async def _run(self, input: object) -> str:
        request = msgspec.convert(input, _BashInput)
        if request.restart:
            await self._session.call("session:close", resource="bash")
            return "The shell was restarted."
        result = await self._session.call("bash:run", command=request.command, stream=False)
        return render(result).text


class _Command(msgspec.Struct, tag_field="command"):
    path: str


class _View(_Command, tag="view"):
    view_range: tuple[int, int] | None = None


class _Create(_Command, tag="create"):
    file_text: str


class _Replace(_Command, tag="str_replace"):
    old_str: str
    new_str: str | None = None


class _Insert(_Command, tag="insert"):
    insert_line: int
    insert_text: str


class TextEditor(BuiltInTool):
    """The text editor tool. It also lists folders, and shows pictures."""

    def to_dict(self) -> BetaToolUnionParam:
        return {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}

    async def _run(self, input: object) -> BetaFunctionToolResultType:
        command = msgspec.convert(input, _View | _Create | _Replace | _Insert)
        if isinstance(command, _View):
            return await self._view(command)
        if isinstance(command, _Replace):
            return await self._replace(command)
        if isinstance(command, _Insert):
            return await self._insert(command)
        made = await self._session.call("file:write", path=command.path, content=command.file_text)
        return f"Wrote {made['path']}."

    async def _view(self, command: _View) -> BetaFunctionToolResultType:
        first, last = command.view_range or (1, -1)
        if first < 1 or (last != -1 and last < first):
            raise ToolError("`view_range` is a first line, from 1, and a later line or -1.")
        lines = {"offset": first} if last == -1 else {"offset": first, "limit": last - first + 1}
        # The lines that are shown must be those that the other commands edit.
        is_text = command.path.lower().endswith((".ipynb", ".eml", ".mbox", ".rtf"))
        source = {"encoding": "utf-8"} if is_text else {}
        try:  # by its name for models, to get a picture that the API accepts
            page = await self._session.call(
                "file_read", path=command.path, line_numbers=True, **lines, **source
            )
        except RpcError:
            if not await self._session.is_folder(command.path):
                raise
            return await self._list(command.path)
        if image := page["image"]:
            return [image_block(image["mime"], image["data"])]
        text: str = page["content"] or "The file is empty."
        if (following := page["next"]) and (last == -1 or following["offset"] <= last):
            cure = "Use bash for the rest" if following["column"] > 1 else "Use `view_range`"
            text += f"\n[Cut off at line {following['offset']}. {cure}.]"
        return text

    async def _list(self, path: str) -> str:
        listing = await self._session.call("file:list", path=path, depth=2)
        names = [e["name"] + "/" * (e["type"] == "directory") for e in listing["entries"]]
        more = ["[There is more.]"] if listing["truncated"] else []
        return "\n".join([f"Two levels of {listing['path']}:", *names, *more])

    async def _replace(self, command: _Replace) -> str:
        try:
            edited = await self._session.call(
                "file:edit", path=command.path, old=command.old_str, new=command.new_str or ""
            )
        except RpcError as error:  # it names parameters that this tool spells otherwise, or lacks
            advice, newline, quoted = str(error).partition("\n")
            advice = advice.replace("`old`", "`old_str`").replace(", or set `replace_all`", "")
            raise ToolError(advice + newline + quoted) from None
        return f"Edited {edited['path']}:\n{edited['snippet']}"

    async def _insert(self, command: _Insert) -> str:
        after, name = command.insert_line, json.dumps(command.path, ensure_ascii=False)
        if after < 0:
            raise ToolError("`insert_line` is the line to insert after, or 0 for the start.")
        lines = command.insert_text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        header = f"--- {name}\n+++ {name}\n@@ -{after},0 +{after + 1},{len(lines)} @@\n"
        await self._session.call("file:patch", patch=header + "".join(f"+{x}\n" for x in lines))
        return f"Inserted lines {after + 1} to {after + len(lines)}."
