"""The HTTP settings that a kubeconfig describes: server, TLS, proxy and credentials.

This is the one module that uses lightkube's undocumented `client_adapter`. It adds what kubectl
does and lightkube doesn't: `tls-server-name`, `proxy-url`, and the `v1` API of credential plugins.
"""

import json
import os
import ssl
import tempfile
from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from pathlib import Path
from subprocess import DEVNULL, CalledProcessError
from typing import Any

import anyio
import httpx2
import msgspec
import yaml  # type: ignore[import-untyped, unused-ignore]
from lightkube import ConfigError, KubeConfig, SingleConfig
from lightkube.config.client_adapter import user_auth, verify_cluster
from lightkube.config.models import User

from sandbox.net.tls import relaxed


class _Credentials(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _PluginOutput(msgspec.Struct):
    status: _Credentials


def client_options(kubeconfig: Path | None, context: str | None) -> dict[str, Any]:
    """Return the arguments of an `httpx2.AsyncClient` for the cluster. This blocks."""
    found = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env()
    config = found.get(context)
    assert config
    user = config.user or User()
    tls = relaxed(verify_cluster(config.cluster, user, config.abs_file))
    # lightkube drops the keys that it doesn't know. A pod's service account has no file.
    entries = yaml.safe_load(config.fname.read_bytes())["clusters"] if config.fname else ()
    clusters = {entry["name"]: entry["cluster"] for entry in entries}
    cluster = clusters.get(config.context.cluster, {})

    async def name_server(request: httpx2.Request) -> None:
        if name := cluster.get("tls-server-name"):
            request.extensions["sni_hostname"] = name

    has_plugin = user.exec and not (user.token or user.token_file)
    return {
        "base_url": config.cluster.server,
        "verify": tls,
        "proxy": cluster.get("proxy-url") or None,
        "auth": _PluginAuth(config, tls) if has_plugin else user_auth(user),
        "event_hooks": {"request": [name_server]},
    }


class _PluginAuth(httpx2.Auth):
    """Logs in by a credential plugin, which is run again when its answer expires or is refused."""

    def __init__(self, config: SingleConfig, tls: ssl.SSLContext) -> None:
        assert config.user and config.user.exec
        self._plugin, self._config, self._tls = config.user.exec, config, tls
        self._credentials: _Credentials | None = None
        self._lock = anyio.Lock()

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        refused = None
        for _ in range(2):
            async with self._lock:  # boxes that start together share one run of the plugin
                credentials = self._credentials
                expiry = credentials and credentials.expiration_timestamp
                if credentials in (None, refused) or (expiry and expiry < datetime.now(UTC)):
                    credentials = self._credentials = await self._run_plugin()
            if credentials and credentials.token:
                request.headers["Authorization"] = f"Bearer {credentials.token}"
            if (yield request).status_code != 401:
                return
            refused = credentials

    async def _run_plugin(self) -> _Credentials:
        plugin = self._plugin
        info = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential"}
        env = os.environ | {entry.name: entry.value for entry in plugin.env or ()}
        env["KUBERNETES_EXEC_INFO"] = json.dumps(info | {"spec": {"interactive": False}})
        program = self._config.abs_file(plugin.command) if "/" in plugin.command else plugin.command
        try:
            done = await anyio.run_process([program, *(plugin.args or ())], stdin=DEVNULL, env=env)
            credentials = msgspec.json.decode(done.stdout, type=_PluginOutput).status
            if credentials.client_certificate_data:
                await anyio.to_thread.run_sync(self._load_certificate, credentials)
            return credentials
        except CalledProcessError as error:
            cause = error.stderr.decode(errors="replace").strip()[-1000:]
        except (OSError, msgspec.DecodeError) as error:
            cause = str(error)
        raise ConfigError(f"the credential plugin {plugin.command} failed: {cause}")

    def _load_certificate(self, credentials: _Credentials) -> None:
        with tempfile.NamedTemporaryFile("w") as file:  # `ssl` reads keys only from files
            file.write(f"{credentials.client_key_data}\n{credentials.client_certificate_data}")
            file.flush()
            self._tls.load_cert_chain(file.name)
