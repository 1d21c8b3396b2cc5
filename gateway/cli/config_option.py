"""`--config`, for the commands that read the configuration."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from sandbox.config import ConfigFile, load_config

PACKAGED_CONFIG = Path(__file__).parent.parent / "config.json"


def add_config_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="default: ./config.json, else the packaged one"
    )


def chosen_config(arguments: Namespace) -> ConfigFile:
    local = Path("config.json")
    return load_config(arguments.config or (local if local.exists() else PACKAGED_CONFIG))
