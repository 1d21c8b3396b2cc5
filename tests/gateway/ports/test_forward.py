"""`towline forward` carries any TCP connection into a box."""

import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from websockets import InvalidStatus

from tests.harness import TOKEN, towline, towline_command, towline_environment

# It speaks first, and gives back what it was sent only once that has ended.
SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 5432))
print("listening", flush=True)
while True:
    with server.accept()[0] as client:
        client.sendall(b"hello ")
        client.sendall(client.makefile("rb").read())
"""


@pytest.fixture(scope="module")
def config():
    tokens = {"narrow": {"token": "narrow", "tools": ["bash:*"]}, "other": {"token": "other"}}
    return {"server": {"tokens": tokens}, "resources": {"bash": {}}}


@contextmanager
def forwarding(gateway, client, port, token=TOKEN):
    id, url = client.call("session:info")["id"], f"{gateway.url}/?token={token}"
    with subprocess.Popen(
        towline_command("forward", port, "--local-port", 0, "--session", id, "--url", url),
        env=towline_environment(gateway.directory),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process, ("127.0.0.1", int(re.search(r":(\d+) ", process.stdout.readline())[1]))
        finally:
            process.kill()


def test_bytes_and_half_closes_pass_until_the_session_ends(gateway, client):
    client.call("bash:run", command="cat > server.py", stdin=SERVER)
    job = client.call("bash:start", command="python3 server.py")["job"]
    client.call("bash:read", job=job, pattern="listening")
    with forwarding(gateway, client, 5432) as (process, address):

        def exchange(size):
            data = os.urandom(size)
            with socket.create_connection(address, 60) as raw, raw.makefile("rb") as reader:
                assert reader.read(6) == b"hello "
                raw.sendall(data)
                raw.shutdown(socket.SHUT_WR)
                return reader.read() == data

        with ThreadPoolExecutor() as pool:
            assert all(pool.map(exchange, [0, 1, 20_000_000]))
        with socket.create_connection(address, 60) as raw:
            assert raw.recv(6) == b"hello "
            client.drop()
            assert raw.recv(1) == b""
        assert process.wait(60) == 125 and "has ended" in process.stderr.read()


def test_a_closed_port_is_named(gateway, client):
    with forwarding(gateway, client, 5432) as (process, address):
        with socket.create_connection(address, 60) as raw:
            assert raw.recv(1) == b""
        assert "refused" in process.stderr.readline()


def test_a_refusal_is_printed(gateway):
    with (
        gateway.connect(token="narrow") as narrow,
        forwarding(gateway, narrow, 5432, "narrow") as (process, address),
    ):
        with socket.create_connection(address, 60) as raw:
            assert raw.recv(1) == b""
        process.kill()
        assert "needs the right to call port:expose" in process.stderr.read()


def test_it_needs_a_session(gateway):
    done = towline(gateway.directory, "forward", 80, "--url", gateway.url)
    assert done.returncode == 125 and "--session" in done.stderr


def test_only_those_who_may_expose_a_port_may_forward_it(gateway, client):
    id = client.call("session:info")["id"]
    viewer = client.call("ticket:create", watch=id)["ticket"]
    with gateway.connect(token="narrow") as narrow:
        own = narrow.call("session:info")["id"]
        for query, token, code in [
            (f"session={id}&port=80", viewer, 403),
            (f"session={id}&port=80", "other", 404),
            (f"session={own}&port=80", "narrow", 403),
            (f"session={id}&port=65536", gateway.token, 400),
            ("port=80", gateway.token, 404),
        ]:
            with pytest.raises(InvalidStatus, match=str(code)):
                gateway.connect(query, token)
