"""A shell's state in a form that another box can take up, which is what checkpoints store.

It is the box's own folder, the shell's directory, and commands, with a NUL between them. Variables
that are still as the box set them are left out: they hold the operator's secrets and the address of
this box's proxy, and the next box has its own.
"""

from __future__ import annotations

import os

from sandbox.in_box import Channel, Record, ToolError, loop, memory_files, proctable

from . import main_shell, shell, shell_script

IMPORT_AHEAD = True


class Unsaved(Record):
    """What a shell's saved state lacks."""

    #: It was running a command, so only its directory and exports are known.
    busy: bool
    has_background_processes: bool


async def save_shell(channel: Channel, name: str) -> Unsaved:
    """Stream a shell's state, which is empty if it has run nothing."""
    saved = shell.shells.get(name)
    if saved is None:
        return Unsaved(False, False)
    await loop.wait(saved.lock.is_free, timeout=main_shell.WAIT_FOR_SHELL)
    busy = not saved.lock.is_free()
    if busy or saved.bash.process.has_ended():
        await channel.send(await _convert(memory_files.content(saved.state)))
    elif saved.bash.report:
        await channel.send(await saved.lock.run(_list(saved, saved.bash.report.cwd)))
    table = proctable.process_table()
    has_started = any(e.session in saved.leaders and e.pid != e.session for e in table)
    return Unsaved(busy, has_started and not busy)


async def save_exports(channel: Channel) -> None:
    """Stream what a job that started now would inherit from the main shell."""
    directory, exports = await main_shell.main_shell_state()
    if exports:
        await channel.send(await _convert(os.fsencode(directory) + b"\0" + exports))


async def restore_shell(channel: Channel, name: str, state: bytes) -> None:
    if name not in shell.shells:
        await shell.prepare(channel, name)
    restored = shell.shells[name]
    await restored.lock.wait()
    restored.is_new = False
    command = shell_script.taking_up(*unpack(state))
    await restored.lock.run(restored.bash.run_quietly(command))
    if restored.bash.report is None:
        raise ToolError(f"The shell {name!r} ended while it read its saved state.")


def unpack(state: bytes) -> tuple[bytes, bytes]:
    """Return the directory and the commands of a state, with this box's paths in them."""
    if not state:
        return os.environb[b"WORKSPACE"], b""
    folder, _, rest = state.partition(b"\0")
    if folder and _own_folder():
        rest = rest.replace(folder, _own_folder())
    directory, _, commands = rest.partition(b"\0")
    return directory, commands


def _own_folder() -> bytes:
    """The folder around an unconfined box's workspace and home, which differs for each box."""
    folder = os.path.dirname(os.environb[b"HOME"])
    return folder if os.path.basename(folder).startswith(b"towline-box-") else b""


async def _list(listed: shell.Shell, directory: str) -> bytes:
    inherited = {n: v for n, v in os.environb.items() if os.fsdecode(n).isidentifier()}
    listing = await listed.bash.output_of(shell_script.listing_changes(inherited))
    exported, _, commands = listing.partition(b"\0")
    if listed.bash.report is None or listed.bash.report.status:
        raise ToolError("A shell could not list its state. The box may be at one of its limits.")
    if unexported := inherited.keys() - exported.split():
        commands = b"builtin export -n %s\n%s" % (b" ".join(sorted(unexported)), commands)
    return b"\0".join([_own_folder(), os.fsencode(directory), commands])


async def _convert(state: bytes) -> bytes:
    """Have a new shell read what a state file holds, and list that."""
    if not state:
        return b""
    reader = shell.Shell()
    try:
        await reader.bash.run_quietly(shell_script.restoring(state))
        return await _list(reader, os.fsdecode(state.partition(b"\0")[0]))
    finally:
        reader.close()
