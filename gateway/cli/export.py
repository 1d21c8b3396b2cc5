"""`towline export`: write a named checkpoint as an OCI image, on the gateway's host."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import anyio

from gateway.cli.config_option import add_config_option, chosen_config
from gateway.cli.output import print_error
from gateway.cli.owner_options import add_owner_options, chosen_owner
from sandbox.boxes.checkpoints.export import export
from schemas.errors import RpcError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a named one, by its name or id")
    parser.add_argument("file", type=Path, metavar="FILE", help="the OCI archive to write")
    add_owner_options(parser, "checkpoint")
    add_config_option(parser)


def run(arguments: Namespace) -> int:
    config = chosen_config(arguments)
    if not (owner := chosen_owner(arguments, config)):
        return 1
    try:
        anyio.run(export, config, owner, arguments.checkpoint, arguments.file)
    except (RpcError, OSError) as error:
        print_error(error)
        return 1
    return 0
