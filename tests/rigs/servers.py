"""Starting another project's server, and talking to it."""

import http.client
import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.harness import wait_for
from tests.rigs.daemon import free_port


@contextmanager
def server(directory, command, env=None, address="127.0.0.1"):
    """Start a command, in which {port} stands for a free port, and yield that port."""
    port = free_port(address)
    directory.mkdir(exist_ok=True)
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(
            [str(word).replace("{port}", str(port)) for word in command],
            cwd=directory,
            env=os.environ | {"HOME": str(directory)} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def listens():
        assert process.poll() is None, (directory / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex((address, port)) == 0

    try:
        wait_for(listens, 180)
        yield port
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.send_signal(signal.SIGKILL)
        process.kill()
        process.wait()


class Http:
    """A kept connection that posts JSON."""

    def __init__(self, port, headers=None):
        self.headers = {"Content-Type": "application/json"} | (headers or {})
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def request(self, method, path, body=None):
        self._connection.request(method, path, body and json.dumps(body).encode(), self.headers)
        response = self._connection.getresponse()
        assert response.status < 300, response.read()
        return response

    def post(self, path, body):
        return json.loads(self.request("POST", path, body).read())

    def close(self):
        self._connection.close()
