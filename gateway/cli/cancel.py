"""`towline cancel SESSION [CALL]`: cancel a live session's running calls."""

from argparse import ArgumentParser, Namespace

from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import Session


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="SESSION", help="an id from `towline sessions`")
    parser.add_argument(
        "call", nargs="?", type=int, help="a number from `towline history`. Default: all"
    )
    add_connection_options(parser)


def run(arguments: Namespace) -> int:
    return run_in_session(arguments, _cancel)


async def _cancel(session: Session, arguments: Namespace) -> int:
    result = await session.call("session:cancel", session=arguments.id, number=arguments.call)
    for number in result["cancelled"]:
        print(f"Cancelled call {number}.")
    if not result["cancelled"]:
        print("No such call is running.")
    return 0
