"""`towline image`: manage the images of bubblewrap boxes, whether or not a gateway runs."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

import anyio

from gateway.cli.config_option import add_config_option, chosen_config
from gateway.cli.output import print_error, print_table
from sandbox.boxes.images.builder import Builder
from sandbox.boxes.images.store import ImageStore
from sandbox.boxes.providers.bubblewrap import BubblewrapProvider
from schemas.config import MIB
from schemas.errors import RpcError

#: What each action takes, and does.
_ACTIONS = {
    "pull": ("NAME...", "fetch images from their registries"),
    "import": ("FILE NAME", "add a tar of a root filesystem, a `docker save` or an OCI archive"),
    "build": ("DIR NAME", "build the Dockerfile in a folder"),
    "list": ("", "show the images"),
    "remove": ("NAME...", "remove images that nothing uses"),
}


def add_arguments(parser: ArgumentParser) -> None:
    summary = "; ".join(f"{name} {words}: {does}" for name, (words, does) in _ACTIONS.items())
    parser.add_argument("action", choices=_ACTIONS, metavar="ACTION", help=summary)
    parser.add_argument("words", nargs="*", metavar="ARGUMENT")
    building = parser.add_argument_group("options of build")
    building.add_argument("-f", "--file", type=Path, help="default: DIR/Dockerfile")
    building.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    building.add_argument("--target", metavar="STAGE")
    add_config_option(parser)


def run(arguments: Namespace) -> int:
    action, words = arguments.action, arguments.words
    expected = _ACTIONS[action][0]
    if not (words if expected.endswith("...") else len(words) == len(expected.split())):
        print_error(f"usage: towline image {action} {expected}")
        return 2
    file = chosen_config(arguments)
    provider = BubblewrapProvider("bubblewrap", file)
    settings = provider.settings
    try:
        store = provider.open_image_store()
        with closing(store.ids):
            if action == "list":
                _list(store)
            elif action == "remove":
                for name in words:
                    store.remove(name)
            else:
                reserve_mb, max_bytes = file.config.storage.reserve_mb, settings.max_image_mb * MIB
                anyio.run(_add, Builder(store, settings, reserve_mb, max_bytes, _report), arguments)
    except (RpcError, OSError) as error:
        print_error(error)
        return 1
    return 0


async def _add(builder: Builder, arguments: Namespace) -> None:
    """Add images, and print the id of each."""
    if limitation := builder.store.ids.limitation:
        await _report(f"All files will belong to root, the only user here. {limitation}")
    if arguments.action == "pull":
        for name in arguments.words:
            print(await builder.pull(name))
        return
    source, name = Path.cwd() / arguments.words[0], arguments.words[1]
    if arguments.action == "import":
        print(await builder.import_archive(source, name))
        return
    options = [f"--build-arg={argument}" for argument in arguments.build_arg]
    options += [f"--target={arguments.target}"] if arguments.target else []
    dockerfile = Path.cwd() / (arguments.file or source / "Dockerfile")
    print(await builder.build(source, dockerfile, name, options))


async def _report(message: str) -> None:
    print(message, file=sys.stderr)


def _list(store: ImageStore) -> None:
    layers, rows = store.layers(), [["NAME", "ID", "SIZE", "ADDED BY"]]
    for name in sorted(store.names(), key=lambda name: name.name):
        size = sum(layers[digest].size for digest in store.layers_of(name.id) & layers.keys())
        short_id = name.id.removeprefix("sha256:")[:12]
        adder = "a session" if name.is_cached else "the operator"
        rows.append([name.name, short_id, f"{-(-size // MIB):,} MB", adder])
    print_table(rows)
