"""`towline init`: write the default configuration."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gateway.cli.config_option import PACKAGED_CONFIG
from schemas.errors import ConfigError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, nargs="?", default=Path("config.json"))


def run(arguments: Namespace) -> int:
    try:
        with arguments.file.open("xb") as file:
            file.write(PACKAGED_CONFIG.read_bytes())
    except OSError as error:
        raise ConfigError(f"Did not write {arguments.file}: {error.strerror}") from None
    print(f"Wrote {arguments.file}")
    return 0
