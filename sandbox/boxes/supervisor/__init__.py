"""The program inside each box. The gateway sends it over the wire at start.

It runs on Python 3.8 or later with the standard library alone, and imports little of that: `json`,
`re`, `typing` or `asyncio` would each add milliseconds and megabytes to every session.

A *service* is an `async def name(channel, **arguments)` in any module here. The gateway calls it
with `box.open("module.name", **arguments)`. A module is loaded when it is first used.
"""
