"""`towline sessions`: list a gateway's live sessions."""

from argparse import ArgumentParser, Namespace
from datetime import timedelta
from typing import Any

from gateway.cli.output import print_table
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import Session

_HEADING = ["ID", "TOKEN", "LABEL", "AGE", "IDLE", "MEMORY", "CPU", "DISK", "RESOURCES", "RUNNING"]


def add_arguments(parser: ArgumentParser) -> None:
    add_connection_options(parser)


def run(arguments: Namespace) -> int:
    return run_in_session(arguments, _list)


async def _list(session: Session, arguments: Namespace) -> int:
    found: list[dict[str, Any]] = []
    while page := (await session.call("session:list", offset=len(found)))["sessions"]:
        found += page
    print_table([_HEADING, *(_row(live) for live in found if live["id"] != session.id)])
    return 0


def _row(live: dict[str, Any]) -> list[str]:
    running = ",".join(live["running"]) + ("" if live["connected"] else " (lingering)")
    times = [str(timedelta(seconds=int(live[name]))) for name in ("age", "idle")]
    names = [live["id"], live["token"], live["label"] or ""]
    usage = live["usage"] or {}
    amounts = [
        "" if usage.get(name) is None else f"{usage[name]:.0f} {unit}"
        for name, unit in (("memory_mb", "MB"), ("cpu_seconds", "s"), ("disk_mb", "MB"))
    ]
    return [*names, *times, *amounts, ",".join(live["resources"]), running]
