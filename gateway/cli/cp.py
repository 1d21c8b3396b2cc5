"""`towline cp SOURCE TARGET`: a file or a folder, to or from a live session or a workspace."""

import asyncio
import os
import posixpath
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from gateway.cli.output import FAILED, print_error
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import Session

#: SESSION:PATH. A single letter before the colon is a Windows drive, not a session.
_IN_BOX = re.compile(r"(\w{2,}|):(.*)", re.DOTALL)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a local path, or SESSION:PATH, or with an option below :PATH"
    )
    parser.add_argument(
        "target", help="the other kind. The source goes inside a folder that exists"
    )
    add_connection_options(parser, joins=True)


def run(arguments: Namespace) -> int:
    source, target = _IN_BOX.fullmatch(arguments.source), _IN_BOX.fullmatch(arguments.target)
    in_box = source or target
    if not in_box or (source and target):
        print_error(
            "Write one of the paths as SESSION:PATH. Start a local one that has a colon with ./"
        )
        return FAILED
    arguments.session, path = in_box[1] or arguments.session, in_box[2] or "."
    # What is copied into a mere fork would be gone with it.
    if not (arguments.session or arguments.workspace or (source and arguments.checkpoint)):
        print_error(
            "Name a live session, as SESSION:PATH, or a --workspace. "
            "`towline sessions` lists the live ones."
        )
        return FAILED
    return run_in_session(arguments, partial(_download if source else _upload, path))


async def _upload(target: str, session: Session, arguments: Namespace) -> int:
    if target.endswith("/") or await session.is_folder(target):
        target = posixpath.join(target, _last_name(arguments.source.replace(os.sep, "/")))
    return _report(await session.upload(arguments.source, target, copy_mode=True))


async def _download(source: str, session: Session, arguments: Namespace) -> int:
    target = arguments.target
    if target.endswith(("/", os.sep)) or await asyncio.to_thread(os.path.isdir, target):
        target = os.path.join(target, _last_name(source))
    os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
    return _report(await session.download(source, target, copy_mode=True))


def _last_name(path: str) -> str:
    """The last part of a path. It is empty for `app/.`, of which only the content is copied."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..", "~") else name


def _report(result: dict[str, Any]) -> int:
    skipped = result.get("skipped", [])
    for each in skipped:
        print_error(f"Skipped {each['path']!r}: {each['reason']}")
    return 1 if skipped else 0
