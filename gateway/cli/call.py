"""`towline call TOOL key=value…`: call one tool, and print its output and result."""

import itertools
import json
import sys
from argparse import ArgumentParser, Namespace
from codecs import BOM_UTF8
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec

from gateway.cli.output import FAILED, print_error
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import Event, InvalidParams, Session
from gateway.client.images import replace_images

_EXTENSIONS = {"image/jpeg": "jpg", "image/png": "png", "image/gif": "gif", "image/webp": "webp"}
_TIMED_OUT = 124
_HELP = (
    "text where the tool takes text, and otherwise JSON. key:=value is always JSON, "
    "and key@=FILE takes the value from a file"
)
_NOT_JSON = object()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tool", help="such as bash:run")
    parser.add_argument("params", nargs="*", default=[], metavar="key=value", help=_HELP)
    parser.add_argument("--json", action="store_true", help="print only the whole result")
    add_connection_options(parser, joins=True)


def run(arguments: Namespace) -> int:
    try:
        given = _read_words(arguments.params)
    except (InvalidParams, OSError) as error:
        print_error(error)
        return FAILED
    return run_in_session(arguments, partial(_call, given))


async def _call(given: dict[str, bytes], session: Session, arguments: Namespace) -> int:
    params = await _parse_params(session, arguments.tool, given)
    streamed = set()
    async with session.stream(arguments.tool, **params) as call:
        while not arguments.json and (event := await call.next_event()):
            streamed.add(event.type)
            _show_event(event)
        result = await call.result()
    if arguments.json:
        print(json.dumps(result, ensure_ascii=False))
    else:
        _show_result(replace_images(result, _save_image), streamed)
    if not isinstance(result, dict):
        return 0
    if isinstance(result.get("exit_code"), int):
        return int(result["exit_code"])
    return _TIMED_OUT if result.get("timed_out") else 1 if result.get("error") else 0


def _read_words(words: list[str]) -> dict[str, bytes]:
    """Map each key, with its `:` or `@`, to its value. Reading a pipe blocks."""
    given = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InvalidParams(f"Write key=value, not {word!r}.")
        from_file = key.endswith("@")
        given[key] = Path(text).read_bytes() if from_file else text.encode(errors="surrogateescape")
    return given


async def _parse_params(session: Session, tool: str, given: dict[str, bytes]) -> dict[str, Any]:
    # The schema is fetched only if it matters: `command=true` is text, `stream=true` is not.
    matters = any(key.endswith("@") or _json(raw) is not _NOT_JSON for key, raw in given.items())
    types = await _string_types(session, tool) if matters else {}
    return {
        key.rstrip(":@"): _value(key, raw, types.get(key.removesuffix("@")))
        for key, raw in given.items()
    }


async def _string_types(session: Session, tool: str) -> dict[str, type]:
    """`str` or `bytes`, for each param that takes nothing but a string."""
    types: dict[str, type] = {}
    for method in (await session.call("rpc.discover"))["methods"]:
        if method["name"].replace(":", "_") == tool.replace(":", "_"):
            for param in method["params"]:
                forms = _forms(param["schema"])
                if {form.get("type") for form in forms} - {"null"} == {"string"}:
                    is_binary = any("contentEncoding" in form for form in forms)
                    types[param["name"]] = bytes if is_binary else str
    return types


def _forms(schema: Any) -> list[dict[str, Any]]:
    """The alternatives that a JSON Schema allows, each with at most one `type`."""
    if not isinstance(schema, dict):  # `true` is a schema too
        return [{}]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": each} for each in schema["type"]]
    if "anyOf" in schema:
        return [form for member in schema["anyOf"] for form in _forms(member)]
    return [schema]


def _value(key: str, raw: bytes, wanted: type | None) -> object:
    if key.endswith("@") and wanted is bytes:
        return raw
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        raise InvalidParams(f"The value of {key}= holds bytes that are not UTF-8.") from None
    if not wanted and (value := _json(raw)) is not _NOT_JSON:
        return value
    if key.endswith(":"):
        raise InvalidParams(f"The value of {key}= is not JSON.")
    return text


def _json(raw: bytes) -> object:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(raw.removeprefix(BOM_UTF8))
    return _NOT_JSON


def _show_event(event: Event) -> None:
    if event.type in ("stdout", "stderr") and isinstance(event.data, str):
        print(event.data, end="", file=getattr(sys, event.type), flush=True)
    elif event.type == "chunk" and isinstance(event.data, str):
        sys.stdout.buffer.write(msgspec.convert(event.data, bytes))
    elif event.type == "image":
        replace_images(event.data, _save_image)
    elif isinstance(event.data, dict) and "message" in event.data:
        print(event.data["message"], file=sys.stderr)
    else:
        shown = json.dumps(replace_images(event.data, _save_image), ensure_ascii=False)
        print(f"{event.type}: {shown}", file=sys.stderr)


def _show_result(result: Any, streamed: set[str]) -> None:
    if not (isinstance(result, dict) and {"stdout", "stderr"} <= result.keys()):
        is_download = "chunk" in streamed or (isinstance(result, dict) and "sha256" in result)
        file = sys.stderr if is_download else sys.stdout
        print(json.dumps(result, indent=2, ensure_ascii=False), file=file)
        return
    for name in "stdout", "stderr":
        if name not in streamed:
            _show_event(Event(name, result[name]))
    if shown := result.get("screen") or result.get("value"):
        print(shown)
    if isinstance(error := result.get("error"), dict):
        print(error.get("traceback") or error.get("message"), file=sys.stderr)
    if result.get("timed_out"):
        print_error("timed out")
    if result.get("dropped"):
        print_error(f"{result['dropped']} earlier characters were too old to be kept")
    if result.get("limit"):
        print_error(f"the box reached its limit on {result['limit']}")


@lru_cache(maxsize=32)  # a picture that was streamed is in the result too
def _save_image(mime: str, data: str) -> str:
    for number in itertools.count(1):
        path = Path(f"towline-{number}.{_EXTENSIONS.get(mime, 'bin')}")
        with suppress(FileExistsError), path.open("xb") as file:
            file.write(msgspec.convert(data, bytes))
            break
    print(f"Saved {path}", file=sys.stderr)
    return str(path)
