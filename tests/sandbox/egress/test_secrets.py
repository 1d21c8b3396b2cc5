"""A secret reaches its hosts over verified TLS, and never the box."""

import base64
import gzip
import json
import re
import shutil
import subprocess
import threading
from urllib.parse import quote

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from websockets.sync.server import serve

from gateway.client import connect_sync
from sandbox.net.secrets.scrubbing import Scrubber, spellings
from tests.harness import run_gateway, towline
from tests.sandbox.egress.origin import Origin, certify

VALUE, OF_A_TOKEN, OF_A_SESSION = "s3cret/of+all-7f3a", "of-a-token-91bc", "of-a-session-55de"
BLANK = "*" * len(VALUE)
AUTHORITY = trustme.CA()
HOST = "host.internal"


def respond(request):
    """Quotes the request's X-Key in every way that the path asks for."""
    key = request.headers.get("X-Key", "").encode()
    if request.path.startswith("/git/"):
        serve_git(request)
    elif request.path == "/gzip":
        body = gzip.compress(bytes(3_000_000) + key[:5]) + gzip.compress(key[5:])
        request.reply(body, headers={"Content-Encoding": "gzip"})
    elif request.path == "/cut":
        request.reply(gzip.compress(b"a line\n" * 9)[:-9], headers={"Content-Encoding": "gzip"})
    elif request.path == "/stored":
        serve_range(request, STORED)
    elif request.path == "/brotli":
        request.reply(key, headers={"Content-Encoding": "br"})
    elif request.path == "/pieces":
        request.wfile.write(b"HTTP/1.1 200 " + key + b"\r\nTransfer-Encoding: chunked\r\n\r\n")
        for byte in key:
            request.wfile.write(b"1\r\n%c\r\n" % byte)
        request.wfile.write(b"0\r\nX-Trailer: " + key + b"\r\n\r\n")
    elif request.path == "/encoded":
        forms = [quote(key), quote(key, ""), json.dumps(key.decode()).replace("/", "\\/")]
        forms += [base64.b64encode(b"x" * n + key).decode() for n in range(3)]
        request.reply("\n".join(forms).encode())
    else:
        body = f"{request.headers}{len(request.body())}".encode()
        request.reply(body, headers={"X-Echo": key.decode()})


STORED = b"<" * 99 + VALUE.encode() + b">" * 99


def serve_range(request, body):
    asked = request.headers["Range"] or request.headers["Request-Range"]
    if not asked:
        return request.reply(body)
    first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", asked).groups()
    part = range(len(body))[int(first or f"-{last}") : int(last) + 1 if first and last else None]
    where = {"Content-Range": f"bytes {part[0]}-{part[-1]}/{len(body)}"}
    return request.reply(body[part.start : part.stop], 206, where)


def serve_git(request):
    if request.headers["Authorization"] != "Basic " + base64.b64encode(LOGIN).decode():
        return request.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
    path, _, query = request.path.removeprefix("/git").partition("?")
    env = {"GIT_PROJECT_ROOT": request.server.repositories, "GIT_HTTP_EXPORT_ALL": "1"}
    env |= {"REQUEST_METHOD": request.command, "PATH_INFO": path, "QUERY_STRING": query}
    env |= {"REMOTE_USER": "agent", "CONTENT_TYPE": request.headers.get("Content-Type", "")}
    answer = subprocess.check_output(["git", "http-backend"], env=env, input=request.body())
    head, _, body = answer.partition(b"\r\n\r\n")
    return request.reply(body, headers=dict(h.split(": ") for h in head.decode().split("\r\n")))


LOGIN = f"agent:{VALUE}".encode()


@pytest.fixture(scope="module")
def site():
    with Origin(respond, certify(AUTHORITY, HOST)) as origin:
        yield origin


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secrets")
    AUTHORITY.cert_pem.write_to_path(directory / "authority.pem")
    token = {"token": "other", "secrets": {"OWN": {"value": OF_A_TOKEN, "hosts": [HOST]}}}
    config = {
        "server": {
            "tokens": {"other": token},
            "audit_log": "audit.jsonl",
            "log": {"level": "debug"},
        },
        "box": {
            "network": {"mode": "allowlist", "allow": [HOST, "127.0.0.2"]},
            "secrets": {"KEY": {"value": "${VALUE}", "hosts": [HOST]}},
        },
        "resources": {"bash": {}},
    }
    env = {"VALUE": f"{VALUE}\n", "SSL_CERT_FILE": str(directory / "authority.pem")}
    with run_gateway(directory, config, env=env) as running:
        yield running


def curl(client, site, path="/", flags=""):
    return client.sh(f'curl -sS -H "X-Key: $KEY" {flags} https://{HOST}:{site.port}{path}')


def test_git_pushes_while_the_value_is_nowhere_to_be_found(gateway, client, site, tmp_path):
    site.repositories = tmp_path
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "app"], check=True)
    client.sh(f"""
        git init -q; head -c 3M /dev/urandom > data; git add .; git commit -qm pushed
        git remote add origin https://agent:$KEY@{HOST}:{site.port}/git/app
        GIT_CURL_VERBOSE=1 GIT_TRACE_REDACT=0 git push origin HEAD:main 2> trace""")
    log = subprocess.check_output(["git", "-C", tmp_path / "app", "log", "--format=%s", "main"])
    assert log == b"pushed\n"

    everything = client.sh("cat /proc/[0-9]*/{environ,cmdline} trace .git/config /dev/shm/.t*; env")
    assert "towline-secret-KEY-placeholder" in everything
    everything += json.dumps(client.call("session:history")) + gateway.log
    everything += (gateway.directory / "audit.jsonl").read_text()
    assert VALUE not in everything and base64.b64encode(LOGIN).decode() not in everything


@pytest.mark.parametrize(
    "command",
    [
        'curl -fs -H "X-Key: $KEY" $URL',
        pytest.param(
            'wget -qO- --header "X-Key: $KEY" $URL',
            marks=pytest.mark.skipif(not shutil.which("wget"), reason="wget is not installed"),
        ),
        'curl -fs --noproxy "*" -H "X-Key: $KEY" $URL',
        """python3 -c 'from os import environ as e; from urllib.request import *
print(urlopen(Request(e["URL"], headers={"X-Key": e["KEY"]})).read())'""",
        """node -e 'const {env} = process
fetch(env.URL, {headers: {"X-Key": env.KEY}}).then((r) => r.text()).then(console.log)'""",
    ],
)
def test_programs_need_no_set_up(client, site, command):
    output = client.sh(f"export URL=https://{HOST}:{site.port}/; {command}")
    assert site.seen[-1].headers["X-Key"] == VALUE and f"X-Key: {BLANK}" in output


@pytest.mark.parametrize(
    "command",
    [
        "pip download --retries 0 -i https://agent:$KEY@$SITE/ package",
        "npm view --fetch-retries 0 --registry https://$SITE/ --//$SITE/:_authToken=$KEY package",
    ],
)
def test_package_managers_log_in(client, site, command):
    site.seen.clear()
    client.bash(f"SITE={HOST}:{site.port}; {command}")
    logins = f"Bearer {VALUE}", f"Basic {base64.b64encode(LOGIN).decode()}"
    assert any(request.headers["Authorization"] in logins for request in site.seen)


def test_echoes_are_scrubbed(client, site):
    echo = curl(client, site, flags='-i -u "agent:$KEY" --compressed -H "Host: other.example"')
    assert f"X-Echo: {BLANK}" in echo and f"Authorization: Basic {'*' * 32}\n" in echo
    assert f"Host: {HOST}:{site.port}" in echo and "Accept-Encoding: identity" in echo
    pieces = curl(client, site, "/pieces", "-i")
    assert pieces.count(BLANK) == 2 and VALUE not in pieces
    assert curl(client, site, "/gzip | tail -c 19") == f"\0{BLANK}"
    assert all(BLANK in form for form in curl(client, site, "/encoded").splitlines())
    assert " 502 " in (refused := curl(client, site, "/brotli", "-i")) and VALUE not in refused
    assert "compressed" in refused and " 200 " in curl(client, site, "/brotli", "-I")


def test_a_truncated_gzip_doesn_t_look_whole(client, site):
    assert client.bash(f"curl -s https://{HOST}:{site.port}/cut")["exit_code"] == 18


def test_ranges_are_exact_and_give_no_part_of_the_value(client, site):
    scrubbed = STORED.decode().replace(VALUE, BLANK)
    parts = {f"{start}-{start + 4}": slice(start, start + 5) for start in (0, 97, 104, 114, 213)}
    parts |= {"105-": slice(105, None), "-110": slice(-110, None), "-999": slice(None)}
    for asked, part in (parts | {"0-1,100-104": slice(None)}).items():
        assert curl(client, site, "/stored", f"-r {asked}") == scrubbed[part]
    assert "Content-Range: bytes 97-101/216" in curl(client, site, "/stored", "-i -r 97-101")
    assert " 416 " in curl(client, site, "/stored", "-i -r 216-")
    assert " 502 " in curl(client, site, "/stored", '-i -H "Request-Range: bytes=100-104"')


def test_a_session_s_own_secrets_neither_break_up_nor_probe_the_operator_s(gateway, site):
    padding = "p" * 40
    guesses = {
        f"GUESS_{ord(guess)}": {"value": padding + guess, "hosts": [HOST]}
        for guess in (VALUE[0], "z")
    }
    with gateway.connect() as client:
        client.call("session:open", resource="box", options={"secrets": guesses})
        assert f"X-More: {padding}{BLANK}\n" in curl(client, site, flags=f"-H X-More:{padding}$KEY")


def test_values_are_not_filled_in_in_turn_nor_without_end(gateway, site):
    secrets = {"LONG": {"value": "towline-secret-KEY-placeholder" * 500, "hosts": [HOST]}}
    with gateway.connect() as client:
        client.call("session:open", resource="box", options={"secrets": secrets})
        curl(client, site, flags="-H X-More:$LONG")
        assert site.seen[-1].headers["X-More"] == secrets["LONG"]["value"]
        assert "128 KiB" in curl(client, site, flags=f"-H X-More:{'$LONG' * 9}")


def test_only_headers_get_it(client, site):
    placeholder = client.sh("printf $KEY")
    assert curl(client, site, "/?$KEY", '-d "$KEY"').endswith(str(len(placeholder)))
    assert site.seen[-1].path == f"/?{placeholder}"


def test_other_hosts_plain_http_and_unverified_servers_never_get_it(client):
    stranger = trustme.CA()
    client.call("bash:run", command="cat > theirs.pem", stdin=stranger.cert_pem.bytes().decode())
    with (
        Origin(respond, certify(stranger, "127.0.0.2"), host="127.0.0.2") as other,
        Origin(respond) as plain,
        Origin(respond, certify(stranger, HOST)) as forged,
        Origin(respond, certify(AUTHORITY, "elsewhere.example")) as misnamed,
    ):
        # That its own certificate reaches the box shows that this TLS isn't opened.
        client.sh(f'curl -fs --cacert theirs.pem -H "X-Key: $KEY" {other.url}')
        client.sh(f'curl -fs -H "X-Key: $KEY" http://{HOST}:{plain.port}')
        for origin in other, plain:
            assert origin.seen[0].headers["X-Key"] == "towline-secret-KEY-placeholder"
        for origin in forged, misnamed:
            assert "only over verified TLS" in curl(client, origin, flags="-k")
            assert not origin.seen


WEBSOCKET = """
import os, socket, ssl, sys
line = ssl.create_default_context().wrap_socket(
    socket.create_connection(("host.internal", sys.argv[1])), server_hostname="host.internal")
line.sendall(f'''GET / HTTP/1.1\r\nHost: x\r\nX-Key: {os.environ["KEY"]}\r\nUpgrade: websocket\r
Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {"A" * 22}==\r
Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n'''.replace("\\n", "\\r\\n").encode())
reader = line.makefile("rb")
while reader.readline().strip(): pass
line.sendall(b"\\x81\\x81\\0\\0\\0\\0?")
message, first = b"", 0
while first not in (0x80, 0x81):
    first, size = reader.read(2)
    data = reader.read(int.from_bytes(reader.read({126: 2, 127: 8}.get(size, 0)), "big") or size)
    message += b"" if first & 8 else data
print(len(message), message[-19:].decode())
""".replace("\r", "")


@pytest.mark.parametrize("fragmented", [False, True])
def test_a_websocket_logs_in_and_is_scrubbed(client, fragmented):
    def echo(socket):
        text = "." * 600_000 + socket.recv() + socket.request.headers["X-Key"]
        socket.ping()
        socket.send([text[:-9], text[-9:-4], text[-4:]] if fragmented else text)

    with serve(echo, "127.0.0.1", 0, ssl=certify(AUTHORITY, HOST), close_timeout=0) as server:
        threading.Thread(target=server.serve_forever).start()
        port = server.socket.getsockname()[1]
        assert client.sh(f"python3 - {port}", stdin=WEBSOCKET) == f"600019 ?{BLANK}\n"


def test_a_token_s_and_a_session_s_secrets_are_theirs_alone(gateway, client, site):
    def sent(session):
        keys = "towline-secret-OWN-placeholder towline-secret-MINE-placeholder"
        curl(session, site, flags=f'-H "X-More: {keys}"')
        return [key for key in site.seen[-1].headers["X-More"].split() if "towline" not in key]

    options = {"secrets": {"MINE": {"value": OF_A_SESSION, "hosts": [f"{HOST}:{site.port}"]}}}
    client.call("session:open", resource="box", options=options)
    assert sent(client) == [OF_A_SESSION] and client.sh("echo $MINE").startswith("towline-secret")
    with gateway.connect(token="other") as other, gateway.connect() as plain:
        assert (sent(other), sent(plain)) == ([OF_A_TOKEN], [])
        with gateway.connect(token=other.call("ticket:create")["ticket"]) as holder:
            assert sent(holder) == [OF_A_TOKEN]
    with gateway.connect(token=client.call("ticket:create", box=options)["ticket"]) as holder:
        holder.call("session:reset")
        assert sent(holder) == [OF_A_SESSION]
    with connect_sync(gateway.url, gateway.token, **options) as own, own.fork() as fork:
        assert fork.call("bash:run", command="echo $MINE")["stdout"].startswith("towline-secret")
    late = client.error("session:open", resource="box", options=options)
    assert "already" in late.message

    checkpoint = client.call("session:checkpoint", name="with-a-secret")["checkpoint"]
    client.call("session:restore", checkpoint=checkpoint)
    assert sent(client) == [OF_A_SESSION]
    with gateway.connect(f"checkpoint={checkpoint}") as fork:
        assert sent(fork) == []
    assert OF_A_SESSION not in json.dumps(client.call("session:history"))
    search = ["grep", "-rlF", "-e", OF_A_SESSION, "-e", OF_A_TOKEN, "."]
    assert (
        subprocess.run(search, cwd=gateway.directory, capture_output=True).stdout
        == b"./config.json\n"
    )


@pytest.mark.parametrize(
    ("name", "secret", "cause"),
    [
        ("KEY", {"value": "line one\nline two", "hosts": [HOST]}, "value"),
        ("KEY", {"value": VALUE, "hosts": ["https://example.com/"]}, "example.com:443"),
        ("KEY", {"value": VALUE, "hosts": []}, "hosts"),
        ("NOT A NAME", {"value": VALUE, "hosts": [HOST]}, "key"),
    ],
)
def test_a_mistake_is_named_and_the_value_is_not(client, tmp_path, name, secret, cause):
    error = client.error("session:open", resource="box", options={"secrets": {name: secret}})
    (tmp_path / "config.json").write_text(json.dumps({"box": {"secrets": {name: secret}}}))
    for message in error.message, towline(tmp_path, "serve", "--port", 0).stderr:
        assert cause in message and secret["value"] not in message


@given(st.lists(st.sampled_from([b"a", b"\n", VALUE[:9].encode(), VALUE.encode()])), st.data())
def test_scrubbing_is_the_same_however_the_stream_is_cut(parts, data):
    stream, scrubber = b"".join(parts), Scrubber([spellings(VALUE.encode()), [b"another secret"]])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    scrubbed = b"".join(map(scrubber.feed, pieces)) + scrubber.feed(b"", is_last=True)
    assert scrubbed == stream.replace(VALUE.encode(), BLANK.encode())
