"""`towline end SESSION...`: end live sessions."""

from argparse import ArgumentParser, Namespace

from gateway.cli.output import FAILED, print_error
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import RpcError, Session


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="+", metavar="SESSION", help="an id from `towline sessions`")
    add_connection_options(parser)


def run(arguments: Namespace) -> int:
    return run_in_session(arguments, _end)


async def _end(session: Session, arguments: Namespace) -> int:
    status = 0
    for id in arguments.ids:
        try:
            await session.call("session:end", session=id)
        except RpcError as error:  # one that has just ended must not spare the rest
            print_error(f"{id}: {error}")
            status = FAILED
    return status
