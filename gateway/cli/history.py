"""`towline history [SESSION]`: a live or recorded session's calls, or the recorded sessions."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from gateway.cli.output import FAILED, print_error, print_table
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import InvalidParams, Session

_PARAMS_CHARS = 70


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", metavar="SESSION", help="live or recorded. Default: list the recorded"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--json", action="store_true", help="print JSON Lines, with results")
    action.add_argument("--delete", action="store_true", help="delete the session's recording")
    add_connection_options(parser)


def run(arguments: Namespace) -> int:
    if arguments.delete and not arguments.id:
        print_error("Name the session whose recording to delete.")
        return FAILED
    return run_in_session(arguments, _delete if arguments.delete else _show)


async def _delete(session: Session, arguments: Namespace) -> int:
    await session.call("recording:delete", session=arguments.id)
    return 0


async def _show(session: Session, arguments: Namespace) -> int:
    items = _lines(session, arguments.id) if arguments.id else _recordings(session)
    if arguments.json:
        async for item in items:
            print(json.dumps(item))
    elif arguments.id:
        rows = [_call_row(line) async for line in items if line["type"] in ("call", "gap")]
        print_table([["CALL", "STARTED", "SECONDS", "METHOD", "OUTCOME", "PARAMS"], *rows])
    else:
        rows = [_recording_row(recording) async for recording in items]
        print_table([["ID", "TOKEN", "OWNER", "LABEL", "STARTED", "CALLS", "MISSED"], *rows])
    return 0


async def _recordings(session: Session) -> AsyncIterator[dict[str, Any]]:
    offset, total = 0, 1
    while offset < total:
        page = await session.call("recording:list", offset=offset, limit=250)
        offset, total = offset + 250, page["total"]
        for recording in page["recordings"]:
            yield recording


async def _lines(session: Session, id: str) -> AsyncIterator[dict[str, Any]]:
    """A live session's history as a recording's lines, or else its recording."""
    try:
        page = await session.call("session:history", session=id)
    except InvalidParams:
        offset = 0
        while offset is not None:
            page = await session.call("recording:read", session=id, offset=offset)
            offset = page["next"]
            for line in page["lines"]:
                yield line
        return
    if page["dropped"]:
        yield {"type": "gap", "missed": page["dropped"], "reason": "they are no longer in memory"}
    while True:
        for call in page["calls"]:
            yield {"type": "call", **call}
        if page["next"] is None:
            return
        page = await session.call("session:history", session=id, after=page["next"])


def _call_row(line: dict[str, Any]) -> list[str]:
    if line["type"] == "gap":
        return ["", "", "", "", f"{line['missed']} missing", line["reason"]]
    seconds = "" if line["seconds"] is None else f"{line['seconds']:.3f}"
    params = json.dumps(line["params"], ensure_ascii=False)[:_PARAMS_CHARS]
    started = _local_time(line["started"])
    return [str(line["call"]), started, seconds, line["method"], _outcome(line), params]


def _outcome(call: dict[str, Any]) -> str:
    if "error" in call:
        return f"error {call['error']['code']}"
    if "result" not in call:
        return "running"
    result = call["result"] if isinstance(call["result"], dict) else {}
    if result.get("timed_out"):
        return "timed out"
    if result.get("exit_code"):
        return f"exit {result['exit_code']}"
    return "raised" if result.get("error") else "ok"


def _recording_row(recording: dict[str, Any]) -> list[str]:
    names = [recording[key] or "" for key in ("session", "token", "owner", "label")]
    counts = [recording["calls"], recording["missed"]] if recording["ended"] else ["no end", ""]
    return [*names, _local_time(recording["started"]), *map(str, counts)]


def _local_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
