"""`towline forward`: serve a port of a live session's box on this machine."""

import asyncio
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress

from websockets import ConnectionClosed, ConnectionClosedError
from websockets.asyncio.client import ClientConnection

from gateway.cli.output import FAILED, print_error
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import ConnectionFailed, Session
from gateway.client.connector import Connector

_CHUNK_BYTES = 256 * 1024


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("port", type=port_number, help="where the server listens in the box")
    parser.add_argument(
        "--local-port",
        type=port_number,
        metavar="PORT",
        help="where to listen on 127.0.0.1. By default the same; 0 picks a free one",
    )
    add_connection_options(parser, joins=True)


def port_number(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


def run(arguments: Namespace) -> int:
    if not (arguments.session or arguments.workspace):
        print_error("Name a live session with --session. `towline sessions` lists them.")
        return FAILED
    arguments.if_held = arguments.if_held or "join"
    return run_in_session(arguments, _forward)


async def _forward(session: Session, arguments: Namespace) -> int:
    info = await session.call("session:info")
    connector = Connector(arguments.url, None, None)
    query = {"session": info["id"], "replica": info["replica"], "port": arguments.port}

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            try:
                async with await connector.connect(connector.token, query, 0) as socket:
                    await _copy_both_ways(reader, writer, socket)
            except ConnectionClosedError as closed:
                print_error(closed.rcvd.reason if closed.rcvd else "The connection was lost.")
            except ConnectionFailed as error:
                print_error(error)

    port = arguments.port if arguments.local_port is None else arguments.local_port
    with closing(await asyncio.start_server(carry, "127.0.0.1", port)) as server:
        port = server.sockets[0].getsockname()[1]
        print(f"127.0.0.1:{port} leads to port {arguments.port} of {info['id']}", flush=True)
        await session.wait_closed()
    print_error("The session has ended.")
    return FAILED


async def _copy_both_ways(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, socket: ClientConnection
) -> None:
    """An empty message ends a direction."""

    async def send() -> None:
        with suppress(ConnectionError, ConnectionClosed):
            while data := await reader.read(_CHUNK_BYTES):
                await socket.send(data)
        with suppress(ConnectionClosed):
            await socket.send(b"")

    sending = asyncio.create_task(send())
    try:
        while data := await socket.recv(decode=False):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
        await sending
    finally:
        sending.cancel()
