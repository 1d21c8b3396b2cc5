"""Each peer doing the work that it can. A driver returns {work: figure}."""

import itertools
import json
import os
import platform
import shutil
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPException

from tests.benchmarks.bench_shell import FIFTY_MB, calls_per_second
from tests.benchmarks.measure import Socket, p50, timings
from tests.benchmarks.peers import work
from tests.rigs import chromium, npm
from tests.rigs.pythons import environment
from tests.rigs.servers import Http, server

OPENENV_APP = """
import sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

class Nothing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = property(lambda self: State())
    def reset(self, **_): return Observation()
    def step(self, action, **_): return Observation()
    async def step_async(self, action, **_): return Observation()

app = create_app(Nothing, Action, Observation, max_concurrent_envs=200)
uvicorn.run(app, port=int(sys.argv[1]), loop="uvloop", log_level="warning")
"""


def fresh_ms(new_session):
    """Time entering a context, with the teardown and the pause that Towline's sessions get."""
    taken = []
    for _ in range(9):
        began = time.perf_counter()
        with new_session():
            taken.append((time.perf_counter() - began) * 1000)
        time.sleep(0.1)
    return p50(taken)


def openenv(directory):
    python = environment("openenv==0.10.*", "uvloop") / "python"
    step = {"type": "step", "data": {}}
    figures = {}
    with server(directory, [python, "-c", OPENENV_APP, "{port}"]) as port:
        for name, depth in (work.CALLS, 1), (work.PIPELINED_CALLS, 16):
            with ExitStack() as stack:
                sockets = [
                    stack.enter_context(Socket(f"ws://127.0.0.1:{port}/ws")) for _ in range(32)
                ]
                for socket, message in itertools.product(
                    sockets, [{"type": "reset", "data": {}}, step]
                ):
                    socket.send(message)
                    assert socket.receive()["type"] == "observation"
                figures[name] = calls_per_second(sockets, step, depth)
    return figures


def swe_rex(directory):
    program = environment("swe-rex==1.4.*", "aiohttp") / "swerex-remote"
    command = [program, "--host", "127.0.0.1", "--port", "{port}", "--auth-token", "t"]
    with server(directory, command) as port, closing(Http(port, {"X-API-Key": "t"})) as http:

        def echo(session):
            action = {
                "session": session,
                "action_type": "bash",
                "command": "echo hi",
                "check": "silent",
            }
            assert "hi" in http.post("/run_in_session", action)["output"]

        @contextmanager
        def fresh():
            session = uuid.uuid4().hex
            http.post("/create_session", {"session": session, "session_type": "bash"})
            echo(session)
            yield session
            http.post("/close_session", {"session": session, "session_type": "bash"})

        with fresh() as kept:
            echo_ms = p50(timings(lambda: echo(kept), 20))
        return {work.ECHO: echo_ms, work.FRESH_SHELL: fresh_ms(fresh)}


def openhands(directory):
    """Its socket starts a new shell for each command, so it has no figure for a fresh session."""
    packages = [f"openhands-{part}==1.58.*" for part in ("agent-server", "sdk", "tools")]
    python = environment(*packages, python=os.environ.get("PYTHON312", "python3.12")) / "python"
    command = [python, "-m", "openhands.agent_server", "--host", "127.0.0.1", "--port", "{port}"]
    env = {"DO_NOT_TRACK": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env |= {"OH_ENABLE_VSCODE": "false", "OH_PRELOAD_TOOLS": "false"}
    with (
        server(directory, command, env) as port,
        Socket(f"ws://127.0.0.1:{port}/sockets/bash-events") as socket,
    ):

        def run(command, size):
            socket.send({"command": command, "timeout": 120})
            while True:
                event = socket.receive()
                size -= len(event.get("stdout") or "")
                if event.get("exit_code") is not None:
                    assert size == 0, size
                    return

        return {
            work.ECHO: p50(timings(lambda: run("echo hi", 3), 300)),
            work.OUTPUT: p50(timings(lambda: run(FIFTY_MB, 50_000_000), 3, 1)),
        }


def jupyter(directory):
    programs = environment("jupyter-kernel-gateway==3.0.*", "ipykernel")
    command = [programs / "jupyter-kernelgateway", "--KernelGatewayApp.ip=127.0.0.1"]
    command += ["--KernelGatewayApp.port={port}", "--KernelManager.transport=ipc"]
    env = {"PATH": f"{programs}:{os.environ['PATH']}"}
    with server(directory, command, env) as port, closing(Http(port)) as http:

        def execute(socket):
            id = uuid.uuid4().hex
            header = {"msg_id": id, "msg_type": "execute_request", "session": "s", "version": "5.3"}
            content = {"code": "x=1", "silent": False}
            socket.send(
                {
                    "header": header,
                    "parent_header": {},
                    "metadata": {},
                    "content": content,
                    "channel": "shell",
                }
            )
            while True:
                socket.acknowledge_at_once()  # or its server waits 40 ms on Nagle's algorithm
                message = socket.receive()
                if (
                    message["msg_type"] == "execute_reply"
                    and message["parent_header"]["msg_id"] == id
                ):
                    assert message["content"]["status"] == "ok"
                    return

        @contextmanager
        def fresh():
            kernel = http.post("/api/kernels", {"name": "python3"})["id"]
            with Socket(f"ws://127.0.0.1:{port}/api/kernels/{kernel}/channels") as socket:
                execute(socket)
                yield socket
            http.request("DELETE", f"/api/kernels/{kernel}").read()

        with fresh() as kept:
            cell_ms = p50(timings(lambda: execute(kept), 300))
        return {work.PYTHON: cell_ms, work.FRESH_PYTHON: fresh_ms(fresh)}


class McpSession:
    """MCP over HTTP, with the GET stream held open and its pings answered."""

    def __init__(self, port):
        self._port, self._ids = port, itertools.count(1)
        self._http = Http(
            port, {"Accept": "application/json, text/event-stream", "Host": f"localhost:{port}"}
        )
        client = {"name": "bench", "version": "1"}
        self._ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self._http.request(
            "POST", "/mcp", {"jsonrpc": "2.0", "method": "notifications/initialized"}
        ).read()
        # Opened before any call, as a ping that finds no stream ends the session.
        pings = Http(port, self._http.headers).request("GET", "/mcp")
        threading.Thread(target=self._answer, args=[pings], daemon=True).start()

    def call(self, name, **arguments):
        result = self._ask("tools/call", name=name, arguments=arguments)
        assert not result.get("isError"), result
        return result

    def reconnect(self):
        """Node closes a connection that has been idle for five seconds."""
        self._http.close()

    def close(self):
        self._http.request("DELETE", "/mcp").read()
        self._http.close()

    def _ask(self, method, **params):
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        response = self._http.request("POST", "/mcp", request)
        if session := response.getheader("Mcp-Session-Id"):
            self._http.headers["Mcp-Session-Id"] = session
        return [*_events(response.read().splitlines())][-1]["result"]

    def _answer(self, pings):
        with suppress(OSError, HTTPException), pings:
            for ping in (event for event in _events(pings) if "id" in event):
                with closing(Http(self._port, self._http.headers)) as http:
                    pong = {"jsonrpc": "2.0", "id": ping["id"], "result": {}}
                    http.request("POST", "/mcp", pong).read()


def _events(lines):
    return (json.loads(line[5:]) for line in lines if line.startswith(b"data: {"))


def playwright_mcp_server(directory, *options):
    program = npm.install("@playwright/mcp@0.0.88") / "node_modules/.bin/playwright-mcp"
    command = [program, "--headless", "--isolated", "--executable-path", chromium.executable()]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--timeout-settle", "0"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    return server(directory, [*command, *options])


def playwright_mcp(directory):
    with (
        work.site() as url,
        playwright_mcp_server(directory) as port,
        closing(McpSession(port)) as kept,
    ):
        kept.call("browser_navigate", url=url)  # which starts Chromium, and keeps it up
        fresh = []
        for _ in range(10):
            began = time.perf_counter()
            with closing(McpSession(port)) as session:
                session.call("browser_navigate", url=url)
                fresh.append((time.perf_counter() - began) * 1000)
            time.sleep(work.PAUSE)
        kept.reconnect()

        def median(tool, **arguments):
            return p50(timings(lambda: kept.call(tool, **arguments), work.BROWSER_CALLS))

        return {
            work.FRESH_BROWSER: p50(fresh),
            work.NAVIGATE: median("browser_navigate", url=url),
            work.CLICK: median("browser_click", target="#count"),
            work.SCREENSHOT: median("browser_take_screenshot"),
        }


@contextmanager
def agent_browser_command(directory):
    """Yield a function that runs its command line, which starts a daemon and a browser at need."""
    directory.mkdir(exist_ok=True)
    machine = "arm64" if platform.machine() == "aarch64" else "x64"
    package = npm.install("agent-browser@0.41.2") / "node_modules/agent-browser"
    program = directory / f"agent-browser-linux-{machine}"
    if not program.exists():  # or the last daemon may still be running it
        shutil.copy(package / "bin" / program.name, program)
        program.chmod(0o755)
    env = {"PATH": os.environ["PATH"], "HOME": str(directory)}
    env["AGENT_BROWSER_EXECUTABLE_PATH"] = str(chromium.executable())
    if os.geteuid() == 0:
        env["AGENT_BROWSER_ARGS"] = "--no-sandbox"

    def run(*arguments):
        done = subprocess.run([program, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    try:
        yield run
    finally:
        run("close")


def agent_browser(directory):
    with work.site() as url, agent_browser_command(directory) as run:
        fresh = []
        for _ in range(10):
            run("close")
            time.sleep(work.PAUSE)
            fresh += timings(lambda: run("open", url), 1, warmup=0)

        def median(*arguments):
            return p50(timings(lambda: run(*arguments), work.BROWSER_CALLS))

        return {
            work.FRESH_BROWSER: p50(fresh),
            work.NAVIGATE: median("open", url),
            work.CLICK: median("click", "#count"),
            work.SCREENSHOT: median("screenshot", directory / "shot.png"),
        }


SANDLOCK_SCRIPT = """
import os, statistics, sys, time
from sandlock import Sandbox

readable = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]
sandbox, times = Sandbox(fs_readable=readable, fs_writable=[sys.argv[1]]), []
for _ in range(200):
    began = time.perf_counter()
    result = sandbox.run(["/bin/echo", "hi"])
    times.append(time.perf_counter() - began)
    assert result.stdout == b"hi\\n", result
print(statistics.median(times) * 1000)
"""


def sandlock(directory):
    """It is a library, so it is timed in its own process, with no socket between."""
    directory.mkdir()
    python = environment("sandlock==0.9.*") / "python"
    return {
        work.PROCESS: float(subprocess.check_output([python, "-c", SANDLOCK_SCRIPT, directory]))
    }


PEERS = {
    "OpenEnv": openenv,
    "SWE-ReX": swe_rex,
    "OpenHands": openhands,
    "Jupyter": jupyter,
    "sandlock": sandlock,
    "Playwright MCP": playwright_mcp,
    "agent-browser": agent_browser,
}
