"""Logging in to another machine as the `ssh` command would, with its host key always verified."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import anyio
from anyio.abc import ByteStream
from msgspec import Meta
from msgspec.structs import replace

from sandbox.concurrency.background import import_off_loop
from schemas.config import Seconds, Section
from schemas.errors import Unavailable

if TYPE_CHECKING:
    from asyncssh import SSHClientConnection, SSHReader, SSHWriter

KEEPALIVE_PROBES = 3
# asyncssh's first choice, ChaCha20, costs it several times as much for each packet.
PREFERRED_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"
_USER_KNOWN_HOSTS = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_GLOBAL_KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")


class SshTarget(Section, kw_only=True, frozen=True):
    """A machine to log in to. What is left out comes from ~/.ssh/config, then ssh's defaults."""

    host: Annotated[str, Meta(min_length=1)]
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    user: str | None = None
    key: str | None = None
    passphrase: str | None = None
    known_hosts: str | None = None
    ssh_config: str | None = None
    jump: "SshTarget | None" = None
    connect_timeout: Seconds = 30
    # A link that carries nothing for this long is taken for dead.
    silence_timeout: Seconds = 60

    def with_paths_from(self, directory: Path) -> Self:
        """The same, with relative paths starting at `directory`: that of the configuration."""
        paths = {name: getattr(self, name) for name in ("key", "known_hosts", "ssh_config")}
        found = {name: str(directory / expanduser(path)) for name, path in paths.items() if path}
        return replace(self, jump=self.jump and self.jump.with_paths_from(directory), **found)

    def __repr__(self) -> str:
        """The machine's name for messages. Unlike the default, it holds no passphrase."""
        user = f"{self.user}@" if self.user else ""
        return f"{user}{self.host}:{self.port}" if self.port else f"{user}{self.host}"


async def load_library() -> None:
    """Import asyncssh, which takes long enough to stall every session if done on the loop."""
    await import_off_loop("asyncssh")


@asynccontextmanager
async def connect(target: SshTarget) -> "AsyncIterator[SSHClientConnection]":
    """Hold a connection to `target`. Its channels carry bytes.

    Raises:
        Unavailable: The login failed. The message gives the cause and the cure.
    """
    await load_library()
    async with AsyncExitStack() as stack:
        options = _options(target)
        if target.jump:
            options["tunnel"] = await stack.enter_async_context(connect(target.jump))
        connection = await _log_in(target, options)
        stack.callback(connection.close)  # never waits, so a dead link can't hold up cleanup
        # sshd holds back its next reply until we acknowledge its last, which Linux delays by 40 ms.
        with suppress(AttributeError, OSError):  # not Linux, or not TCP
            connection.get_extra_info("socket").setsockopt(socket.SOL_TCP, socket.TCP_QUICKACK, 1)
        yield connection


def _options(target: SshTarget) -> dict[str, Any]:
    given = {
        "host": target.host,
        "port": target.port,
        "username": target.user,
        "client_keys": target.key and [expanduser(target.key)],
        "passphrase": target.passphrase,
        "known_hosts": target.known_hosts and expanduser(target.known_hosts),
        "config": target.ssh_config and [expanduser(target.ssh_config)],
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    if target.key:
        options["agent_path"] = None  # a full agent would use up the server's few attempts
    return options | {
        "encoding": None,
        "encryption_algs": PREFERRED_CIPHERS,
        "keepalive_interval": target.silence_timeout / (KEEPALIVE_PROBES + 1),
        "keepalive_count_max": KEEPALIVE_PROBES,
        # Agents work at the far end: whatever ~/.ssh/config says, lend them nothing of ours.
        "agent_forwarding": False,
        "x11_forwarding": False,
        "send_env": [],
        "request_pty": False,
    }


def _known_hosts(options: dict[str, Any]) -> list[str]:
    """The files of host keys that `ssh` would read. This blocks.

    Left to itself, asyncssh skips those in /etc, and takes `UserKnownHostsFile none` to mean
    "trust anyone".
    """
    import asyncssh

    if "known_hosts" in options:
        return [options["known_hosts"]]
    without_keys = {"config": ()} | options | {"client_keys": None}
    config: Any = asyncssh.SSHClientConnectionOptions(**without_keys).config
    files = [
        *config.get("UserKnownHostsFile", _USER_KNOWN_HOSTS),
        *config.get("GlobalKnownHostsFile", _GLOBAL_KNOWN_HOSTS),
    ]
    # Given an empty list, it would fall back on its own choice.
    return [file for file in map(expanduser, files) if os.access(file, os.R_OK)] or [os.devnull]


async def _log_in(target: SshTarget, options: dict[str, Any]) -> "SSHClientConnection":
    import asyncssh

    try:
        with anyio.fail_after(target.connect_timeout):
            options["known_hosts"] = await anyio.to_thread.run_sync(_known_hosts, options)
            return await asyncssh.connect(**options)
    except asyncssh.HostKeyNotVerifiable:
        cause = (
            f"its host key is not in {target.known_hosts or 'known_hosts'}, or has changed. "
            "Check the key's fingerprint, then add it, for instance by logging in once with ssh."
        )
    except asyncssh.PermissionDenied:
        cause = "it accepted none of our keys. Set `user` and `key`, or add a key to ssh-agent."
    except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
        cause = f"the private key can't be read ({error}). Check `key` and `passphrase`."
    except TimeoutError:
        cause = f"no answer within {target.connect_timeout:g} s (`connect_timeout`)."
    except (asyncssh.Error, OSError, ValueError) as error:
        cause = str(error)
    raise Unavailable(f"Can't log in to {target} over SSH: {cause}")


class ChannelStream(ByteStream):
    """An SSH channel as an anyio stream: `ChannelStream(*await connection.open_connection(…))`."""

    def __init__(self, reader: "SSHReader[bytes]", writer: "SSHWriter[bytes]") -> None:
        from asyncssh import Error

        self._reader = reader
        self._writer = writer
        self._link_errors = (Error, OSError)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        try:
            data = await self._reader.read(max_bytes)
        except self._link_errors as error:
            raise anyio.BrokenResourceError(str(error)) from error
        if not data:
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        try:
            self._writer.write(item)
            await self._writer.drain()
        except self._link_errors as error:
            raise anyio.BrokenResourceError(str(error)) from error

    async def send_eof(self) -> None:
        self._writer.write_eof()

    async def aclose(self) -> None:
        self._writer.close()
