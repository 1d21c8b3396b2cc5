"""A real gateway process, and a plain WebSocket client for it."""

import itertools
import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from websockets.sync.client import connect

from tests.tracebacks import WatchedLog

ROOT = Path(__file__).parent.parent
TOKEN = "token-of-the-tests"
TIMEOUT = 60
#: The names of the process outside a local box, whose child is the first inside.
BOX_PARENTS = ("towline-monitor", "bwrap")


class RpcFailure(Exception):
    def __init__(self, error):
        super().__init__(f"{error['code']}: {error['message']}")
        self.code, self.message = error["code"], error["message"]


class Client:
    """One session. Calls may overlap: `start` several, then `finish` each."""

    def __init__(self, socket):
        self.socket = socket
        self._ids = itertools.count(1)
        self._responses = {}
        self._events = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def start(self, method, /, **params):
        id = next(self._ids)
        self.socket.send(
            json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        )
        return id

    def finish(self, id, timeout=TIMEOUT):
        """Return a call's result, or raise RpcFailure."""
        while id not in self._responses:
            self._read(timeout)
        response = self._responses.pop(id)
        if "error" in response:
            raise RpcFailure(response["error"])
        return response["result"]

    def call(self, method, /, **params):
        return self.finish(self.start(method, **params))

    def error(self, method, /, **params):
        """Return the RpcFailure of a call that must fail."""
        return self.failure(self.start(method, **params))

    def failure(self, id):
        try:
            result = self.finish(id)
        except RpcFailure as failure:
            return failure
        raise AssertionError(f"the call succeeded: {result!r:.500}")

    def events(self, id):
        """The call's `{type, data}` events that have come and `next_event` hasn't taken."""
        return self._events.setdefault(id, [])

    def next_event(self, id, timeout=TIMEOUT):
        while not self.events(id):
            assert id not in self._responses, f"the call ended: {self._responses[id]}"
            self._read(timeout)
        return self.events(id).pop(0)

    def bash(self, command, **params):
        return self.call("bash:run", command=command, **params)

    def sh(self, command, **params):
        """Return the stdout of a command that must succeed."""
        result = self.bash(command, **params)
        assert result["exit_code"] == 0, result
        return result["stdout"]

    def exchange(self, frame):
        """Send a raw frame and return the next one, parsed."""
        self.socket.send(frame)
        return json.loads(self.socket.recv(TIMEOUT))

    def drop(self):
        """End the connection as a killed client does, with no closing handshake."""
        with suppress(OSError):
            self.socket.socket.shutdown(2)
        self.socket.close()

    def _read(self, timeout):
        message = json.loads(self.socket.recv(timeout))
        if message.get("method") == "stream":
            event = message["params"]
            self.events(event.pop("id")).append(event)
        elif "id" in message:
            self._responses[message["id"]] = message


class Gateway:
    def __init__(self, process, url, directory, banner):
        self.process, self.url, self.directory, self.banner = process, url, directory, banner
        self.port = int(url.rpartition(":")[2])
        self.token = TOKEN

    def connect(self, query="", token=TOKEN, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        options = {"additional_headers": headers, "ping_interval": None, "proxy": None} | options
        return Client(connect(f"{self.url}/?{query}", open_timeout=TIMEOUT, **options).__enter__())

    def get(self, path, headers=None):
        """Return the status and body of an HTTP GET."""
        request = urllib.request.Request(f"http{self.url[2:]}{path}", headers=headers or {})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=TIMEOUT) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def wait_until_ready(self, timeout=300):
        wait_for(lambda: self.get("/readyz")[0] == 200, timeout)

    @property
    def log(self):
        return (self.directory / "gateway.log").read_text()

    def processes(self):
        """All that the gateway has started."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def descendants(self):
        """All but the helpers that start boxes, which belong to no session."""
        return [p for p in self.processes() if not (is_zygote(p) or is_network_helper(p))]

    def find(self, matches):
        """The live descendants that match. One that ends while we look at it is left out."""
        found = []
        for process in alive(self.descendants()):
            with suppress(psutil.NoSuchProcess):
                if matches(process):
                    found.append(process)
        return found

    def named(self, *names):
        return self.find(lambda process: process.name() in names)

    def boxed(self, *names):
        """Those in a box: the gateway runs a passing `python3` of its own, too."""
        return self.find(
            lambda process: (
                process.name() in names and any(p.name() in BOX_PARENTS for p in process.parents())
            )
        )


def is_zygote(process):
    with suppress(psutil.Error):
        return process.name() == "towline-zygote"
    return False


def is_network_helper(process):
    with suppress(psutil.Error):
        return any("network.capture_program" in word for word in process.cmdline())
    return False


def towline_command(*arguments):
    return [sys.executable, "-m", "gateway", *map(str, arguments)]


def towline_environment(directory, env=None):
    base = {
        "PYTHONPATH": str(ROOT),
        "PYTHONDONTWRITEBYTECODE": None,  # or each of hundreds of gateways compiles all the source
        "TOWLINE_TOKEN": TOKEN,
        "XDG_DATA_HOME": str(directory / "data"),
    }
    return {k: v for k, v in (os.environ | base | (env or {})).items() if v is not None}


def towline(directory, *arguments, env=None, **options):
    """Run a `towline` command to its end."""
    return subprocess.run(
        towline_command(*arguments),
        **{"cwd": directory, "capture_output": True, "text": True, "timeout": 300} | options,
        env=towline_environment(directory, env),
    )


@contextmanager
def run_gateway(
    directory, config, *, env=None, command=None, arguments=(), ready=True, **popen_options
):
    """Serve `config` (None: no file) from `directory`. In `env`, None unsets a variable."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (directory / "config.json").write_text(json.dumps(config))
    with (directory / "gateway.log").open("w") as log:
        process = subprocess.Popen(
            [*(command or towline_command()), "serve", "--port", "0", *arguments],
            cwd=directory,
            env=towline_environment(directory, env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            **popen_options,
        )
    with process, closing(WatchedLog(directory / "gateway.log", process.pid)) as watched_log:
        try:
            banner = ""
            while '"jsonrpc"' not in banner and (line := process.stdout.readline()):
                banner += line
            found = re.search(r"listening on (\S+)", banner)
            assert found, (directory / "gateway.log").read_text()
            gateway = Gateway(process, found[1], directory, banner)
            if ready:
                gateway.wait_until_ready()
            yield gateway
        finally:
            process.terminate()
            try:
                process.wait(TIMEOUT)
            finally:
                process.kill()
        watched_log.check()


def wait_for(condition, timeout=TIMEOUT):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


def alive(processes):
    """Those of some psutil processes that still run."""
    running = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running
