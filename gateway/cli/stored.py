"""What `towline checkpoint` and `towline workspace` share: listing and deleting."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from datetime import datetime
from typing import Any

from gateway.cli.output import print_table
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import Session
from schemas.errors import ConfigError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "delete"])
    parser.add_argument("names", nargs="*", default=[], metavar="NAME", help="what to delete")
    add_connection_options(parser)


def list_or_delete(kind: str, key: str, columns: dict[str, str]) -> Callable[[Namespace], int]:
    """Make a command's `run`.

    Args:
        kind: The first part of its methods' names.
        key: The parameter of its `delete` method.
        columns: The headings of the table's first columns, and the field that each shows.
    """

    async def work(session: Session, arguments: Namespace) -> int:
        for name in arguments.names:
            await session.call(f"{kind}:delete", **{key: name})
        if arguments.action == "list":
            found: list[dict[str, Any]] = []
            while page := (await session.call(f"{kind}:list", offset=len(found)))[f"{kind}s"]:
                found += page
            print_table([[*columns, "CREATED", "SIZE", "IMAGE"], *map(row, found)])
        return 0

    def row(each: dict[str, Any]) -> list[str]:
        created = datetime.fromtimestamp(each["created"]).astimezone()
        cells = [each[field] or "" for field in columns.values()]
        size = f"{each['size'] / 1e6:.1f} MB"
        return [*cells, f"{created:%Y-%m-%d %H:%M}", size, each["image"] or ""]

    def run(arguments: Namespace) -> int:
        if bool(arguments.names) != (arguments.action == "delete"):
            raise ConfigError(f"Write `towline {kind} list` or `towline {kind} delete NAME`.")
        return run_in_session(arguments, work)

    return run
