"""The limit: the gateway's libraries with nothing on top. It answers every request at once."""

import asyncio

import msgspec
import uvloop
from websockets import ConnectionClosed
from websockets.asyncio.server import serve


async def answer(connection):
    try:
        while True:
            request = msgspec.json.decode(await connection.recv(decode=False))
            for _ in range(request["params"].get("chunks", 0)):
                event = {"method": "stream", "params": {"data": "x" * 65536}}
                await connection.send(msgspec.json.encode(event), text=True)
            response = {"jsonrpc": "2.0", "id": request["id"], "result": {}}
            await connection.send(msgspec.json.encode(response), text=True)
    except ConnectionClosed:
        pass


async def main():
    async with serve(answer, "127.0.0.1", 0, compression=None) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main())
