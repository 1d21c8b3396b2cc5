"""`--token` and `--owner`, for commands that work on an owner's stored data with no gateway."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

import msgspec

from gateway.cli.output import print_error
from sandbox.config import ConfigFile
from sandbox.owner import MAIN_TOKEN_NAME, Owner, OwnerName


def add_owner_options(parser: ArgumentParser, owned: str) -> None:
    parser.add_argument(
        "--token",
        default=MAIN_TOKEN_NAME,
        metavar="NAME",
        help=f"the name of the token that owns the {owned} (default: {MAIN_TOKEN_NAME})",
    )
    parser.add_argument(
        "--owner", type=_owner_name, metavar="NAME", help="an owner under it, as in ticket:create"
    )


def chosen_owner(arguments: Namespace, file: ConfigFile) -> Owner | None:
    """The owner that the options name. If the token is unknown, say so and return None."""
    if arguments.token not in (tokens := [MAIN_TOKEN_NAME, *file.config.server.tokens]):
        # The value isn't repeated, as it may be the secret itself.
        print_error(f"--token takes a token's name: {', '.join(tokens)}.")
        return None
    return Owner(arguments.token, arguments.owner)


def _owner_name(name: str) -> str:
    try:
        return str(msgspec.convert(name, OwnerName))
    except (msgspec.ValidationError, UnicodeError):
        raise ArgumentTypeError("use 1 to 256 characters") from None
