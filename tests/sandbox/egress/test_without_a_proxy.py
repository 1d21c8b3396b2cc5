"""Programs that ignore `http_proxy`, in a real box, against servers on the gateway's host."""

import hashlib
import os
import socket
import subprocess
import threading
from contextlib import closing

import anyio
import psutil
import pytest

from sandbox.boxes.network.capture import Capturer
from sandbox.boxes.network.interceptor import MAX_PACKETS_PER_SECOND
from tests.harness import is_network_helper, run_gateway, wait_for
from tests.rigs import needs
from tests.rigs.daemon import free_port
from tests.rigs.sshd import sshd
from tests.sandbox.egress.origin import Origin

BLOB = os.urandom(20_000_000)
FAR_ADDRESS = "192.0.2.7"
CONNECT = """
import socket, sys
try: socket.create_connection((sys.argv[1], int(sys.argv[2])))
except OSError as error: sys.exit(type(error).__name__)
"""


def respond(request):
    if request.command == "PUT":
        request.reply(hashlib.sha256(request.body()).hexdigest().encode())
    else:
        request.reply(BLOB if request.path == "/blob" else b"ahoy")


@pytest.fixture(scope="module")
def origin():
    with Origin(respond) as server:
        yield server


@pytest.fixture(scope="module")
def url(origin):
    return f"http://host.internal:{origin.port}"


@pytest.fixture(scope="module")
def config():
    network = {"mode": "allowlist", "allow": ["localhost", "listed.test:1", FAR_ADDRESS]}
    return {"resources": {"bash": {}, "code": {}}, "box": {"network": network}}


@pytest.fixture(scope="module")
def gateway(config, tmp_path_factory):
    """It has a company's proxy, which stands in for every host beyond loopback."""

    def name_the_target(request):
        request.wfile.write(f"HTTP/1.1 200 OK\r\n\r\n{request.path}".encode())
        request.close_connection = True

    with Origin(name_the_target) as proxy:
        env = {name: None for name in os.environ if name.lower().endswith("_proxy")}
        env["all_proxy"] = proxy.url
        with run_gateway(tmp_path_factory.mktemp("gateway"), config, env=env) as running:
            yield running


@pytest.fixture
def client(client):
    client.sh("unset {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY")
    return client


def connect(client, host, port):
    return client.bash(f"python3 - {host} {port}", stdin=CONNECT)


#: Each has a resolver or a way of connecting of its own.
CLIENTS = {
    "node": ("nodejs", "node -e 'fetch(process.argv[1]).then(r => r.text()).then(console.log)' $u"),
    "curl": ("curl", "curl -4sS $u"),
}


@pytest.mark.parametrize("program", CLIENTS)
def test_a_client_reaches_an_allowed_host(client, url, program):
    package, command = CLIENTS[program]
    needs.program(program, package)
    assert client.sh(f"u={url}; {command}").strip() == "ahoy"


def test_a_client_reaches_an_allowed_address(client):
    assert client.sh(f"cat < /dev/tcp/{FAR_ADDRESS}/5432") == f"{FAR_ADDRESS}:5432"


def test_git_works_over_ssh(client, tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "repo.git"], check=True)
    with sshd(tmp_path / "sshd") as server:
        remote = f"ssh://{server.target['user']}@host.internal:{server.port}{tmp_path}/repo.git"
        client.sh(
            "cat > ~/key; chmod 600 ~/key", stdin=(server.directory / "client_key").read_text()
        )
        client.sh("export GIT_SSH_COMMAND='ssh -i ~/key -o StrictHostKeyChecking=accept-new'")
        client.sh(
            f"git init -q && git commit -qm a --allow-empty && git push -q {remote} HEAD:tide"
        )
        assert "refs/heads/tide" in client.sh(f"git ls-remote {remote}")


def test_a_large_file_moves_both_ways(client, url):
    echoed = client.sh(f"curl -fsSO {url}/blob && curl -fsS -T - {url}/up < blob")
    assert echoed == hashlib.sha256(BLOB).hexdigest()


def test_more_connections_than_the_limit_wait_their_turn(client, url):
    options = "-sS -H 'Connection: close' --parallel --parallel-immediate --parallel-max 300"
    assert client.sh(f"curl {options} '{url}/[1-300]'") == "ahoy" * 300


def test_a_failure_is_a_failure_to_connect_and_is_explained(client):
    closed = free_port()
    for host, port, error, cause in [
        ("host.internal", closed, "ConnectionRefusedError", f"{closed}: connection refused"),
        ("listed.test", 2, "ConnectionRefusedError", 'add "listed.test:2" to box.network.allow'),
        ("192.0.2.8", 2, "ConnectionRefusedError", "192.0.2.8:2 is blocked"),
        ("unlisted.test", 1, "gaierror", 'add "unlisted.test" to box.network.allow'),
    ]:
        result = connect(client, host, port)
        assert result["stderr"] == f"{error}\n"
        assert len(result["network_errors"]) == 1
        assert cause in result["network_errors"][0]
    assert "network_errors" not in client.bash("false")


def test_a_cell_and_a_job_are_told_why_too(client):
    cell = client.call("code:run", code="import socket; socket.gethostbyname('cell.test')")
    assert "cell.test is blocked" in cell["network_errors"][0]
    job = client.call("bash:start", command="getent hosts job.test")["job"]
    assert (
        "job.test is blocked" in client.call("bash:read", job=job, timeout=60)["network_errors"][0]
    )


def test_a_harnesss_program_is_told_why_too(client):
    result = client.call("bash:exec", argv=["getent", "hosts", "exec.test"])
    assert "exec.test is blocked" in result["network_errors"][0]


def test_a_box_gets_only_so_many_answers_a_second(client):
    script = r"""
import contextlib, socket, time
names = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
names.connect((open("/etc/resolv.conf").read().split()[1], 53))
answers, end = 0, time.monotonic() + 0.95
while time.monotonic() < end:
    with contextlib.suppress(BlockingIOError):
        names.send(b"id\1\0\0\1\0\0\0\0\0\0\6listed\4test\0\0\1\0\1")
        answers += bool(names.recv(512))
print(answers)
"""
    assert 0 < int(client.sh("python3", stdin=script)) <= MAX_PACKETS_PER_SECOND
    client.sh("getent hosts listed.test")


def test_localhost_is_the_boxs_own_and_the_error_names_the_hosts(client, origin):
    result = client.bash(f"curl -s localhost:{origin.port}")
    assert result["exit_code"] == 7
    assert f"host.internal:{origin.port}" in result["network_errors"][0]


def test_the_boxs_own_servers_keep_their_ports(client, origin, url):
    script = f"""
import socket, urllib.request
servers = [socket.create_server(("", port)) for port in (53, 80, 443, {origin.port})]
names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("", 53))
print(urllib.request.urlopen("{url}").read())
for server in servers:
    socket.create_connection(("app.localhost", server.getsockname()[1]))
    server.accept()
socket.socket(type=socket.SOCK_DGRAM).sendto(b"mine", ("127.0.0.1", 53))
print(names.recv(99))
"""
    assert client.sh("python3", stdin=script) == "b'ahoy'\nb'mine'\n"


def test_a_server_may_speak_first_and_a_client_may_half_close(client):
    def serve():
        with listener.accept()[0] as connection, connection.makefile("rb") as received:
            connection.sendall(b"hello ")
            connection.sendall(received.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        script = f"""
import socket
connection = socket.create_connection(("host.internal", {listener.getsockname()[1]}))
connection.sendall(connection.recv(6).upper())
connection.shutdown(socket.SHUT_WR)
print(connection.makefile().read())
"""
        assert client.sh("python3", stdin=script) == "HELLO \n"


def test_narrowing_or_a_drop_ends_a_connection(gateway, serve):
    def connections():
        opened = psutil.Process(gateway.process.pid).net_connections()
        return [c for c in opened if c.raddr == ("127.0.0.1", silent.port)]

    silent = serve(lambda request: request.rfile.read())
    command = f"curl --noproxy '*' host.internal:{silent.port}"
    with gateway.connect() as client:
        call = client.start("bash:run", command=command)
        wait_for(lambda: silent.seen)
        client.call("session:network", mode="none")
        assert client.finish(call)["exit_code"] == 52  # an empty reply
        assert "this session has no network" in client.bash(command)["network_errors"][0]
        client.call("session:network", mode="allowlist")
        client.start("bash:run", command=command)
        wait_for(connections)
        client.drop()
    wait_for(lambda: not connections())


def test_each_box_has_its_own_names(gateway, client):
    lookup = "getent hosts {} | cut -d' ' -f1"
    with gateway.connect() as other:
        assert client.sh(lookup.format("listed.test")) == other.sh(lookup.format("host.internal"))


def test_boxes_that_bubblewrap_starts_are_served_though_the_helper_is_killed(tmp_path, config, url):
    box = config["box"] | {"spares": 0, "providers": {"bubblewrap": {"zygote": False}}}
    with run_gateway(tmp_path, config | {"box": box}) as gateway:
        (helper,) = filter(is_network_helper, gateway.processes())
        helper.kill()
        wait_for(lambda: helper.status() == psutil.STATUS_ZOMBIE)
        with gateway.connect() as client:
            assert client.sh(f"curl -sS --noproxy '*' {url}") == "ahoy"


async def test_a_kernel_that_refuses_the_rules_is_named_and_leaves_no_route():
    nft, ip = needs.program("nft", "nftables"), needs.program("ip", "iproute2")
    clash = "table ip towline { chain towline { type filter hook output priority 0; }; }"
    script = f"{ip} link set lo up; {nft} '{clash}'; echo; read _; {ip} route show table all"
    async with await anyio.open_process(["unshare", "-Urn", "sh", "-c", script]) as box:
        await box.stdout.receive()
        with closing(Capturer()) as capturer:
            async with capturer.capture(box.pid) as network:
                assert network is None
        await box.stdin.aclose()
        routes = await box.stdout.receive()
    assert "have no network, as the kernel refused nf_tables" in capturer.describe()
    assert b"127.0.0.1" in routes and b"default" not in routes
