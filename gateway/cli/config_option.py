"""`--config`, for the commands that read the configuration."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

import msgspec

from sandbox.config import ConfigFile, load_config
from schemas.config import Config

PACKAGED_CONFIG = Path(__file__).parent.parent / "config.json"

#: What tells our config.json from another program's.
_OUR_SECTIONS = re.compile(rb'"(box|resources|apis)"\s*:\s*\{')
_UNUSED_WHEN_PRIVATE = ("host", "token", "tokens", "tls")


def add_config_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="default: ./config.json, else the packaged one"
    )


def chosen_config(arguments: Namespace) -> ConfigFile:
    local = Path("config.json")
    return load_config(arguments.config or (local if local.exists() else PACKAGED_CONFIG))


def unasked_config() -> ConfigFile:
    """Return ./config.json or else the packaged one, for a command that no person started.

    An MCP host starts us in whatever folder is open, and a configuration can run code. So one that
    was only found may take away from the packaged one. If it adds anything, the start is refused.
    """
    local, packaged = Path("config.json"), load_config(PACKAGED_CONFIG)
    if not local.is_file() or not _OUR_SECTIONS.search(local.read_bytes()):
        return packaged
    file = load_config(local)
    if added := _additions(file.config, packaged.config):
        raise file.error(
            added[0],
            "this is taken only from a file that is named, as anyone may have put this one here. "
            f"If you trust it, add `--config {file.path}`",
        )
    return file


def _additions(config: Config, packaged: Config) -> list[tuple[str, ...]]:
    """Return the places of the settings that may reach further than the packaged ones."""
    harmless: set[tuple[str, ...]] = {
        ("box", "limits"),
        ("box", "spares"),
        ("box", "network", "mode"),
    }
    if config.box.provider in ("bubblewrap", "docker"):
        harmless.add(("box", "provider"))
    harmless |= {("resources", name) for name, it in config.resources.items() if not it.enabled}
    harmless |= {
        ("server", name)
        for name, value in msgspec.structs.asdict(config.server).items()
        if name in _UNUSED_WHEN_PRIVATE or type(value) in (int, float)  # a limit or a timeout
    }

    def compare(ours: object, theirs: object, where: tuple[str, ...]) -> list[tuple[str, ...]]:
        if where in harmless or ours == theirs:
            return []
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return [at for key in ours for at in compare(ours[key], theirs.get(key), (*where, key))]
        return [where]

    return compare(msgspec.to_builtins(config), msgspec.to_builtins(packaged), ())
