"""A plugin whose tools' names say the opposite of their traits, and which adds tools as it runs."""

import anyio

from sandbox.server.backends import Backend, ToolError, register_api_tool, tool
from schemas.errors import ConfigError

ORDER = {
    "type": "object",
    "properties": {
        "box": {"$ref": "#/$defs/size"},
        "emit": {"type": ["boolean", "null"]},
        "gift-note": True,
    },
    "required": ["box"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["small", "large"]}},
}


class Shop(Backend):
    name, description, version = "shop", "Sells things", "2.1"

    async def warmup(self):
        await self.add_tool("shop:order", self.order, input_schema=ORDER, description="Order.")

    async def initialize(self, worker_id, config):
        return {"orders": 0}

    async def order(self, arguments, session_info, emit):
        session_info["orders"] += 1
        await emit("progress", "packing")
        return {"got": arguments, "number": session_info["orders"]}

    @tool("shop:add")
    async def add(self, name: str, schema: dict | None = None):
        def plain(number: int):
            return number

        try:
            await self.add_tool(name, plain, input_schema=schema, read_only=True)
        except ConfigError as error:
            raise ToolError(str(error)) from None

    @tool("shop:remove")
    async def remove(self, name: str):
        self.remove_tool(name)

    @tool("shop:watch")
    async def watch(self):
        return "sold a watch"

    @tool("shop:camera", endless=True, viewable=True)
    async def camera(self, emit):
        await emit("progress", "filming")
        await anyio.sleep_forever()

    @tool("shop:pay", secret_input=("pin",))
    async def pay(self, amount: int, pin: str = ""):
        raise ToolError(f"{pin or 'Nothing'} is the wrong PIN.")


@register_api_tool("maintain", for_models=False, audited=False)
async def maintain():
    return "maintained"


@register_api_tool("login", secret_input=True)
async def login(password: str, emit):
    await emit("progress", f"Trying {password}")
    return {"field": password}


@register_api_tool("visits")
async def visits(session_info):
    session_info["count"] = session_info.get("count", 0) + 1
    return session_info["count"]
