"""Logging in as a kubeconfig says, against a stand-in for the API server on loopback."""

import base64
import json
import queue
import select
import socket
import ssl
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
import trustme
from wsproto import ConnectionType, WSConnection
from wsproto.events import AcceptConnection, BytesMessage

from sandbox.boxes.providers.kubernetes.api import Cluster, Refused
from sandbox.boxes.providers.kubernetes.exec_stream import SUBPROTOCOL
from sandbox.boxes.providers.kubernetes.login import client_options

AUTHORITY = trustme.CA()
SERVER_NAME = "api.cluster.test"
V1 = "client.authentication.k8s.io/v1"
#: What each WebSocket carried after its first message.
LAST_BYTES = queue.Queue()


class Handler(BaseHTTPRequestHandler):
    """An API server that says who asked, and a proxy in front of it."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        token = self.headers["Authorization"]
        names = self.connection.getpeercert() or {}
        body = json.dumps({"token": token, "names": names.get("subjectAltName")}).encode()
        self.send_response(401 if token == "Bearer stale" else 201)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        peer = WSConnection(ConnectionType.SERVER)
        peer.initiate_upgrade_connection(
            [(name.encode(), value.encode()) for name, value in self.headers.items()], self.path
        )
        self.wfile.write(peer.send(AcceptConnection(SUBPROTOCOL)))
        self.rfile.read1()
        self.wfile.write(peer.send(BytesMessage(b"\1out")))
        LAST_BYTES.put(self.rfile.read1())

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tunnels = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def kubeconfig(tmp_path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.verify_mode = ssl.CERT_OPTIONAL
    AUTHORITY.issue_cert(SERVER_NAME).configure_cert(tls)
    AUTHORITY.configure_trust(tls)

    def write(user, **cluster):
        cluster = {
            "server": f"https://127.0.0.1:{server.server_port}",
            "tls-server-name": SERVER_NAME,
            "certificate-authority-data": base64.b64encode(AUTHORITY.cert_pem.bytes()).decode(),
        } | cluster
        content = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(content))
        return tmp_path / "kubeconfig"

    with serving(tls) as server:
        yield write


def plugin(directory, *answers):
    """A user whose credential plugin gives each of these answers once, in turn."""
    (directory / "answers").write_text(json.dumps(answers))
    (directory / "plugin").write_text(f"""#!{sys.executable}
import json, os, pathlib
file = pathlib.Path(os.environ["ANSWERS"])
first, *rest = json.loads(file.read_text())
file.write_text(json.dumps(rest))
print(json.dumps(json.loads(os.environ["KUBERNETES_EXEC_INFO"]) | {{"status": first}}))
""")
    (directory / "plugin").chmod(0o755)
    env = [{"name": "ANSWERS", "value": str(directory / "answers")}]
    return {"exec": {"apiVersion": V1, "command": "./plugin", "env": env}}


async def identity(cluster):
    async with cluster.pods() as pods:
        return await pods.create({})


async def test_the_servers_name_and_a_proxy_are_used(kubeconfig):
    with serving() as proxy:
        path = kubeconfig({"token": "t"}, **{"proxy-url": f"http://127.0.0.1:{proxy.server_port}"})
        assert (await identity(Cluster(path, None, "n")))["token"] == "Bearer t"
        assert len(proxy.tunnels) == 1


async def test_a_plugin_runs_again_only_when_its_token_is_refused_or_expired(kubeconfig, tmp_path):
    expired = {"token": "old", "expirationTimestamp": "2001-01-01T00:00:00Z"}
    user = plugin(tmp_path, {"token": "stale"}, expired, {"token": "new"})
    cluster = Cluster(kubeconfig(user), None, "n")
    tokens = [(await identity(cluster))["token"] for _ in range(3)]
    assert tokens == ["Bearer old", "Bearer new", "Bearer new"]


async def test_a_plugin_may_give_a_certificate(kubeconfig, tmp_path):
    issued = AUTHORITY.issue_cert("gateway.test")
    answer = {
        "clientCertificateData": issued.cert_chain_pems[0].bytes().decode(),
        "clientKeyData": issued.private_key_pem.bytes().decode(),
    }
    cluster = Cluster(kubeconfig(plugin(tmp_path, answer)), None, "n")
    assert await identity(cluster) == {"token": None, "names": [["DNS", "gateway.test"]]}


async def test_a_failed_plugin_is_named(kubeconfig, tmp_path):
    with pytest.raises(Refused, match=r"(?s)plugin \./plugin failed: .*not enough values"):
        await identity(Cluster(kubeconfig(plugin(tmp_path)), None, "n"))


def test_certificates_are_verified_but_not_by_the_strict_rules(kubeconfig, monkeypatch):
    def as_in_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    tls = client_options(kubeconfig({"token": "t"}), None)["verify"]
    assert not tls.verify_flags & ssl.VERIFY_X509_STRICT
    assert tls.verify_mode == ssl.CERT_REQUIRED and tls.check_hostname


async def test_a_stream_ends_with_no_closing_handshake(kubeconfig):
    # Writing one could wait for ever on a node that has gone.
    cluster = Cluster(kubeconfig({"token": "t"}), None, "n")
    async with cluster.pods() as pods, pods.execute("box", ["cat"]) as stream:
        await stream.send(b"in")
        assert await stream.receive() == b"out"
    assert await anyio.to_thread.run_sync(LAST_BYTES.get, True, 30) == b""
