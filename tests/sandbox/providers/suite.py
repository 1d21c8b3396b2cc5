"""What every provider must do. Inherit from ProviderSuite, and give it a `box_config` fixture.

Most tests share one box, since a virtual machine takes long to boot.
"""

import base64
import hashlib
import random
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.gateway.ports.visiting import seen, start_app
from tests.harness import alive, run_gateway, wait_for

RESOURCES = {"bash": {}, "file": {}, "code": {}}
SMALL_LIMITS = {"memory_mb": 250, "disk_mb": 20, "processes": 12}


@contextmanager
def web_server():
    """Serve on the host's loopback. `paths` lists what was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"from the host")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


def processes_with(argument):
    everything = psutil.process_iter(["cmdline"])
    return alive(process for process in everything if argument in (process.info["cmdline"] or ()))


def start_daemons(client):
    """Start three processes that try to outlive their shell, and return an argument of theirs."""
    mark = f"3600.{secrets.randbelow(10**9)}"
    client.sh(f"sleep {mark} & nohup sleep {mark} &>/dev/null & (setsid sleep {mark} &)")
    wait_for(lambda: client.bash(f"pgrep -cfx 'sleep {mark}'")["stdout"] == "3\n")
    return mark


class ProviderSuite:
    #: Seconds that a box may take to start.
    start_timeout = 100
    #: The address at which a box with a way out would find the host's loopback.
    host_address = "127.0.0.1"

    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls):
        """The `box` section of the configuration, without `network`."""
        raise NotImplementedError

    @pytest.fixture
    def places(self):
        """A function that returns the set of containers, pods or directories that now exist."""
        return set

    def host_processes(self, gateway, mark):
        """The processes of this host that must end with the box where `mark` was started."""
        daemons = processes_with(mark)
        assert len(daemons) == 3
        return daemons

    @pytest.fixture(scope="class")
    @classmethod
    def allowed(cls):
        with web_server() as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def config(cls, box_config, allowed):
        network = {"mode": "allowlist", "allow": [f"127.0.0.1:{allowed.server_port}"]}
        return {"box": box_config | {"network": network}, "resources": RESOURCES}

    @pytest.fixture(scope="class")
    @classmethod
    def gateway(cls, config, tmp_path_factory):
        with run_gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
            yield gateway

    @pytest.fixture(scope="class")
    @classmethod
    def shared_client(cls, gateway):
        with gateway.connect() as client:
            yield cls.with_box(client)

    @pytest.fixture
    def shared(self, shared_client):
        """The shared box, with its shell back in the workspace whatever the last test did."""
        yield shared_client
        shared_client.sh("cd /workspace")

    @classmethod
    def with_box(cls, client):
        client.finish(client.start("session:open", resource="box"), cls.start_timeout)
        return client

    def test_usage_is_measured(self, shared):
        id = shared.call("session:info")["id"]
        hold = "python3 -c \"held = b'x' * 50 * 2**20; input('held')\""
        job = shared.call("bash:start", command=hold)["job"]

        def usage():
            sessions = shared.call("session:list")["sessions"]
            found = next(each["usage"] for each in sessions if each["id"] == id)
            return found if found and found["memory_mb"] > 50 else None

        found = wait_for(usage)
        shared.call("bash:stop", job=job)
        assert found["memory_mb"] < 300 and found["cpu_seconds"] > 0

    def test_files_are_watched(self, shared):
        shared.sh("mkdir watched")
        watch = shared.start("file:watch", path="watched")
        assert shared.next_event(watch)["type"] == "ready"
        shared.sh("touch watched/new")
        assert shared.next_event(watch)["data"][0]["path"] == "watched/new"
        shared.sh("rm -r watched")
        shared.failure(watch)

    def test_the_shell_keeps_its_state(self, shared):
        assert shared.bash("true")["cwd"] == "/workspace"
        shared.sh("mkdir deep; cd deep; export V=1; f() { echo F; }")
        assert shared.sh("pwd; echo $V; f") == "/workspace/deep\n1\nF\n"
        result = shared.bash(r"printf 'a\xffé'; echo oops >&2; (exit 3)")
        assert (result["stdout"], result["stderr"], result["exit_code"]) == (
            "a\ufffdé",
            "oops\n",
            3,
        )

    def test_a_checkpoint_brings_files_and_the_shell_back_in_another_box(self, gateway, shared):
        shared.sh("mkdir -p saved/old; cd saved; echo 1 > old/file; echo 2 > gone; echo 3 > ~/kept")
        shared.call("session:checkpoint")
        shared.sh("mv old new; chmod 640 new/file; ln new/file link; rm gone; echo 4 > /tmp/kept")
        shared.sh("said='two words'; say() { echo $said $PWD; }")
        look = "stat -c '%n %a %y' * new/*; stat -c %h link; cat link ~/kept /tmp/kept; say"
        saved, seen = shared.call("session:checkpoint")["checkpoint"], shared.sh(look)
        shared.sh("echo later > link")
        with gateway.connect(f"checkpoint={saved}") as fork:
            assert self.with_box(fork).sh(look) == seen

    def test_output_streams_until_the_call_is_cancelled(self, shared):
        call = shared.start("bash:run", command="echo first; sleep 600")
        assert shared.next_event(call) == {"type": "stdout", "data": "first\n"}
        shared.call("call:cancel", id=call)
        assert shared.failure(call).code == -32800
        assert shared.sh("echo ok") == "ok\n"

    def test_a_program_runs_apart_from_the_shell(self, shared):
        shared.sh("cd /tmp; export V=shell")
        argv = ["sh", "-c", 'cat; echo "$PWD $V"; exit 3']
        result = shared.call("bash:exec", argv=argv, stdin="in ", env={"V": "own"})
        assert (result["stdout"], result["exit_code"]) == ("in /workspace own\n", 3)

    def test_terminals_can_be_opened(self, shared):
        program = "import os; print(os.ttyname(os.openpty()[1]))"
        assert shared.sh(f"python3 -c '{program}'").startswith("/dev/pts/")

    def test_files_are_shared_with_the_shell(self, shared):
        shared.call("file:write", path="bin/greet", content="#!/bin/sh\necho 测试 > ~/said\n")
        shared.sh("chmod +x bin/greet && bin/greet && cp ~/said /tmp/said")
        assert shared.call("file:read", path="/tmp/said")["content"] == "测试\n"

    def test_a_preview_leads_to_a_server_in_the_box(self, shared):
        [url] = start_app(shared, 3999)
        assert seen(url, "/a/b")["path"] == "/a/b"

    def test_an_archive_of_someone_elses_files_unpacks(self, shared):
        shared.sh("touch theirs; tar -cf theirs.tar --owner=4321 --remove-files theirs")
        assert shared.sh("tar -xf theirs.tar && ls theirs") == "theirs\n"

    def test_megabytes_pass_unchanged_both_ways(self, shared):
        content = random.Random(0).randbytes(5_000_000)
        shared.call("file:upload", path="big", data=base64.b64encode(content).decode())
        assert shared.sh("sha256sum < big").split()[0] == hashlib.sha256(content).hexdigest()
        shared.finish(call := shared.start("file:download", path="big"))
        chunks = [event["data"] for event in shared.events(call) if event["type"] == "chunk"]
        assert b"".join(base64.b64decode(chunk) for chunk in chunks) == content

    def test_code_keeps_its_state_and_shares_the_workspace(self, shared):
        shared.sh("echo 20 > number")
        assert shared.call("code:run", code="x = int(open('number').read())")["error"] is None
        assert shared.call("code:run", code="x + 22")["value"] == "42"

    def test_the_proxy_reaches_what_is_allowed(self, shared, allowed):
        url = f"http://127.0.0.1:{allowed.server_port}/"
        assert shared.sh(f"curl -sS --noproxy '' {url}") == "from the host"
        assert shared.sh(f"curl -sS --noproxy '' --proxytunnel {url}") == "from the host"

    def test_tls_is_opened_for_a_secret_s_host_and_trusted(self, gateway, allowed):
        secrets = {"KEY": {"value": "never in the box", "hosts": ["127.0.0.1"]}}
        with gateway.connect() as client:
            opening = client.start("session:open", resource="box", options={"secrets": secrets})
            client.finish(opening, self.start_timeout)
            # The gateway answers this itself, so the server needs no TLS.
            curl = "curl -sS --noproxy '' -X OPTIONS --request-target '*'"
            answer = client.sh(f"echo $KEY; {curl} https://127.0.0.1:{allowed.server_port}")
        assert answer.startswith("towline-secret-KEY") and "must be for a path" in answer

    def test_there_is_no_other_way_out(self, shared):
        with web_server() as other:
            port = other.server_port
            refusal = shared.sh(f"curl -sS --noproxy '' http://127.0.0.1:{port}/")
            direct = shared.bash(f"curl -m 3 --noproxy '*' http://{self.host_address}:{port}/")
        assert "box.network.allow" in refusal
        assert direct["exit_code"] in (7, 28)  # refused, or never answered
        assert other.paths == []

    def test_nothing_of_the_gateway_shows(self, shared, gateway):
        assert gateway.token not in shared.sh("env")
        assert shared.bash(f"test -e {gateway.directory}/config.json")["exit_code"] == 1

    def test_killing_every_python_leaves_the_box(self, shared):
        # Only ever inside a process namespace of the box's own.
        assert "towline-supervisor" in shared.sh("tr '\\0' ' ' < /proc/1/cmdline")
        shared.bash("touch survivor; pkill -9 python; pkill python")
        assert shared.sh("ls survivor") == "survivor\n"

    def test_each_box_has_its_own_localhost_and_files(self, shared, gateway):
        with gateway.connect() as other:
            clients = {"one": shared, "two": self.with_box(other)}
            for name, client in clients.items():
                client.sh(f"test ! -e name && echo {name} > name")
                client.sh("python3 -m http.server --bind 127.0.0.1 3000 &>/dev/null &")
            for name, client in clients.items():
                page = wait_for(lambda c=client: c.bash("curl -sf localhost:3000/name")["stdout"])
                assert page == f"{name}\n"
            shared.sh("kill $!; rm name")

    @contextmanager
    def doomed_box(self, config, directory, places):
        """Yield a gateway, a client and its box's processes. Afterwards, the box must go."""
        before = places()
        with run_gateway(directory, config) as gateway, gateway.connect() as client:
            processes = self.host_processes(gateway, start_daemons(self.with_box(client)))
            made = places() - before
            yield gateway, client, processes
            wait_for(lambda: not alive(processes))
            wait_for(lambda: not made & places())

    def test_a_dropped_socket_ends_the_box(self, config, tmp_path, places):
        with self.doomed_box(config, tmp_path, places) as (_, client, _):
            client.drop()

    def test_a_killed_gateway_ends_the_box(self, config, tmp_path, places):
        with self.doomed_box(config, tmp_path, places) as (gateway, _, _):
            gateway.process.kill()

    def lose_box(self, processes):
        """Kill a box from outside, given its `host_processes`."""
        supervisor = next(p for p in processes[0].parents() if "towline-supervisor" in p.cmdline())
        supervisor.kill()

    def test_a_lost_box_fails_its_calls_and_reset_gives_another(self, config, tmp_path, places):
        with self.doomed_box(config, tmp_path, places) as (_, client, processes):
            call = client.start("bash:run", command="touch old; echo running; sleep 600")
            client.next_event(call)
            self.lose_box(processes)
            for failure in client.failure(call), client.error("bash:run", command="true"):
                assert "box was lost" in failure.message and "session:reset" in failure.message
            client.call("session:reset")
            assert self.with_box(client).sh("ls") == ""


def assert_small_limits_hold(client):
    """Meet each of SMALL_LIMITS, and check that the result names it."""
    threads = "import threading; [threading.Timer(0.5, int).start() for _ in range(40)]"
    for limit, command in {
        "memory": "python3 -c 'bytearray(300_000_000).upper()'",
        "processes": f"python3 -c '{threads}'",
        "disk": "head -c 21M /dev/zero > big",
    }.items():
        result = client.call("bash:read", **client.call("bash:start", command=command), timeout=50)
        assert result["exit_code"] != 0 and result["limit"] == limit, result


def assert_system_calls_are_filtered(client):
    assert "Seccomp:\t2" in client.sh("cat /proc/self/status")
    assert "not permitted" in client.bash("unshare --user --mount true")["stderr"]
