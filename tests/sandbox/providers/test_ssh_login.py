"""sandbox.net.ssh against a real OpenSSH server."""

import os
import socket
import subprocess

import anyio
import msgspec
import pytest

from sandbox.net.ssh import ChannelStream, SshTarget, connect, login
from schemas.errors import Unavailable
from tests.rigs import needs
from tests.rigs.daemon import daemon
from tests.rigs.sshd import make_key, sshd


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / ".ssh").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return tmp_path


async def output_of(command, settings):
    async with connect(msgspec.convert(settings, SshTarget)) as connection:
        return (await connection.run(command, check=True)).stdout


async def refusal(settings):
    with pytest.raises(Unavailable) as caught:
        await output_of("true", settings)
    return str(caught.value)


def host_block(name, server, *lines):
    target = server.target
    return "\n".join(
        [
            f"Host {name}",
            "HostName 127.0.0.1",
            f"Port {server.port}",
            f"IdentityFile {target['key']}",
            *lines,
            f"UserKnownHostsFile {target['known_hosts']}\n",
        ]
    )


@pytest.fixture
def agent(server, home, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(home / "agent"))
    command = [needs.program("ssh-agent", "openssh-client"), "-d", "-a", home / "agent"]
    with daemon(command, home / "agent.log", ready="Agent pid"):
        subprocess.run(["ssh-add", "-q", server.target["key"]], check=True)
        yield


async def test_a_channel_carries_any_bytes(server):
    async with connect(msgspec.convert(server.target, SshTarget)) as connection:
        process = await connection.create_process("cat")
        stream = ChannelStream(process.stdout, process.stdin)
        await stream.send(b"\xff\x00\n")
        await stream.send_eof()
        assert b"".join([data async for data in stream]) == b"\xff\x00\n"
        with pytest.raises(anyio.BrokenResourceError):
            await stream.send(b"late")


async def test_a_key_in_the_agent_logs_in(server, agent):
    assert await output_of("echo hi", server.target | {"key": None}) == b"hi\n"


async def test_ssh_config_is_followed_but_lends_nothing(server, home, agent, monkeypatch):
    monkeypatch.setenv("SECRET", "x")
    lending = host_block("lab", server, "ForwardAgent yes", "SendEnv *", "RequestTTY force")
    (home / ".ssh/config").write_text(lending)
    assert await output_of("echo [$SSH_AUTH_SOCK$SSH_TTY$SECRET]", {"host": "lab"}) == b"[]\n"


async def test_jump_hosts(server, home):
    with sshd(home / "bastion") as bastion:
        assert await output_of("echo hi", server.target | {"jump": bastion.target}) == b"hi\n"
        assert bastion.logins == 1
        (home / ".ssh/config").write_text(
            host_block("bastion", bastion) + host_block("lab", server, "ProxyJump bastion")
        )
        assert await output_of("echo hi", {"host": "lab"}) == b"hi\n"
        assert bastion.logins == 2


async def test_an_encrypted_key_needs_its_passphrase(server, home):
    with open(server.directory / "authorized_keys", "a") as keys:
        keys.write(make_key(home / "locked", passphrase="open sesame"))
    target = server.target | {"key": "~/locked"}
    assert await output_of("echo hi", target | {"passphrase": "open sesame"}) == b"hi\n"
    message = await refusal(target | {"passphrase": "open barley"})
    assert "`passphrase`" in message and "barley" not in message


async def test_an_unknown_or_changed_host_key_is_refused(server, home):
    assert "host key" in await refusal(server.target | {"known_hosts": None})
    (home / ".ssh/known_hosts").write_text(f"127.0.0.1 {make_key(home / 'other')}")
    assert "host key" in await refusal(server.target | {"known_hosts": None})


async def test_a_host_may_be_known_only_to_the_whole_machine(server, home, monkeypatch):
    assert "/etc/ssh/ssh_known_hosts" in login._GLOBAL_KNOWN_HOSTS
    monkeypatch.setattr(login, "_GLOBAL_KNOWN_HOSTS", ["absent", server.target["known_hosts"]])
    (home / ".ssh/known_hosts").write_text(f"elsewhere {make_key(home / 'other')}")
    assert await output_of("echo hi", server.target | {"known_hosts": None}) == b"hi\n"


async def test_ssh_config_cannot_turn_verification_off(server, home):
    for value in ("none", os.devnull):
        lax = host_block("lab", server, "StrictHostKeyChecking no", f"UserKnownHostsFile {value}")
        (home / ".ssh/config").write_text(lax)
        assert "host key" in await refusal({"host": "lab"})


async def test_other_failures_name_their_cause(server, home):
    make_key(home / "stranger")
    assert "accepted none of our keys" in await refusal(server.target | {"key": "~/stranger"})
    assert "no-such-key" in await refusal(server.target | {"key": "~/no-such-key"})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        mute = server.target | {"port": listener.getsockname()[1], "connect_timeout": 0.2}
        assert "no answer within 0.2 s" in await refusal(mute)
