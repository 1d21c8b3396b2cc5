"""A plugin whose hooks write to a journal, and wait wherever a test has put a gate."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import sys
import threading
import time
from pathlib import Path
from typing import Dict, List, Optional  # noqa: UP035

import anyio
import msgspec

from sandbox.server.backends import Backend, ToolError
from sandbox.server.backends.tools import register_api_tool
from sandbox.server.core.decorators import tool


def note(*words):
    with open("journal", "a") as journal:
        print(*words, file=journal)


async def pass_gate(name):
    while Path(f"gate-{name}").exists():
        await anyio.sleep(0.005)


class CounterOptions(msgspec.Struct):
    start: int = 0


class Counter(Backend):
    name = "counter"
    Options = CounterOptions

    async def warmup(self):
        await pass_gate(f"{self.name}-warmup")

    async def shutdown(self):
        note(self.name, "shutdown")

    async def initialize(self, worker_id, config, options):
        note(self.name, "initializing", worker_id)
        await pass_gate(f"{self.name}-initialize")
        await anyio.sleep(config.get("pause", 0))
        if options.start == 666:
            sys.exit("a plugin gives up")
        if options.start < 0:
            raise ToolError("start must not be negative")
        note(self.name, "initialized", worker_id)
        return {"total": options.start}

    async def cleanup(self, worker_id, session_info):
        note(self.name, "cleaning", worker_id)
        await pass_gate(f"{self.name}-cleanup")
        await anyio.sleep(self.config.get("pause", 0))
        note(self.name, "cleaned", worker_id)
        if session_info["total"] == 13:
            raise asyncio.CancelledError  # as `task.cancel(); await task` does

    @tool("counter:add")
    async def add(self, amount: int, session_info: dict, pause: float = 0) -> dict:
        """Add to the total.

        Args:
            amount: How much.
        """
        await anyio.sleep(pause)
        session_info["total"] += amount * self.config.get("step", 1)
        return {"total": session_info["total"]}

    @tool("counter:hang", concurrent=True)
    async def hang(self, emit, worker_id):
        try:
            await emit("progress", "hanging")
            await anyio.sleep_forever()
        finally:
            note(self.name, "cancelled", worker_id)


class Second(Backend):
    name = "second"
    Options = CounterOptions
    initialize, cleanup = Counter.initialize, Counter.cleanup

    @tool("second:touch")
    async def touch(self):
        return "touched"


class Broken(Backend):
    name = "broken"

    async def warmup(self):
        raise OSError("no such device as key-of-the-forecast")

    @tool("broken:use")
    async def use(self):
        return "used"


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


class Tree(msgspec.Struct):
    children: list[Tree] = []


@register_api_tool("shapes")
async def shapes(
    table: Dict[str, List[int]],  # noqa: UP006
    point: Optional[Point] = None,  # noqa: UP045
    pair: tuple[int, str] = (1, "a"),
    tree: Tree | None = None,
    data: bytes = b"",
    anything=None,
    names: list[str] = ["default"],  # noqa: B006
):
    return [table, point.x + point.y, pair, tree, len(data), anything, names]


@register_api_tool("weather", config_key="forecast")
async def weather(city: str, units: str = "F", **config) -> dict:
    """Report the weather."""
    return {"city": city, "units": units, "settings": sorted(config)}


@register_api_tool("keyed")
async def keyed(**config):
    return "never"


@register_api_tool("leak", config_key="forecast")
async def leak(how: str, **config):
    kinds = {"tool": ToolError, "bug": ValueError, "cancel": asyncio.CancelledError}
    raise kinds.get(how, sys.exit)(f"failed with {config['api_key']}")


@register_api_tool("blocking")
def blocking(seconds: float, emit):
    emit("progress", "started")
    time.sleep(seconds)
    return threading.current_thread() is not threading.main_thread()


@register_api_tool("echo")
async def echo(value=None, repeat: int = 1):
    return value * repeat if repeat > 1 else value


@register_api_tool("count")
async def count(to: int, emit, padding: int = 0, pause: float = 0):
    for number in range(to):
        await emit("number", [number, "x" * padding])
        if pause:
            await anyio.sleep(pause)
    note("counted", to)
    return to


@register_api_tool("bulky")
async def bulky(size: int, emit, pause: float = 0, event: bool = False):
    await anyio.sleep(pause)
    if event:
        return await emit("bulk", "x" * size)
    return "x" * size


@register_api_tool("spin")
async def spin(seconds: float):
    """Hold the event loop, as a call does whose work is all on the CPU."""
    time.sleep(seconds)
    note("spun")


@register_api_tool("tasks")
async def tasks():
    return len(asyncio.all_tasks())


overlapping = set()


@register_api_tool("overlap")
async def overlap(seconds: float, emit):
    """Return how many of these calls were running when this one began."""
    overlapping.add(emit)
    count = len(overlapping)
    await anyio.sleep(seconds)
    overlapping.remove(emit)
    return count


marker = contextvars.ContextVar("marker", default=None)


@register_api_tool("mark")
async def mark(value: str, pause: float = 0):
    """Return a context variable as this call found it, and as it left it."""
    found = marker.get()
    marker.set(value)
    if pause:
        await anyio.sleep(pause)
    return [found, marker.get()]
