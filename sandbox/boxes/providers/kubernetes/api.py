"""A client of the Kubernetes API server, for the pods of one namespace.

lightkube supplies the types, but its client has neither strict validation nor a two-way `exec`.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx2
import msgspec
from httpx2.websockets import WebSocketUpgradeError
from lightkube import ApiError, ConfigError
from lightkube.models.core_v1 import EventList
from lightkube.resources.core_v1 import Pod

from sandbox.boxes.providers.kubernetes.exec_stream import SUBPROTOCOL, ExecStream
from sandbox.boxes.providers.kubernetes.login import client_options
from sandbox.boxes.providers.kubernetes.manifest import CONTAINER, LABEL
from sandbox.boxes.providers.kubernetes.status import quote
from schemas.errors import OverLimit, ToolError, Unavailable

T = TypeVar("T")

_REQUEST_SECONDS = 30
_SECONDS_TO_ANSWER_A_PING = 60
_ATTEMPTS = 5
#: The server is busy, or another request changed the namespace's quota first.
_TRY_AGAIN = (429, 409)


class Refused(Unavailable):
    """A lasting refusal: only a change to the cluster or to our configuration ends it."""


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _PodList(msgspec.Struct):
    items: list[Pod]


class Cluster:
    """A namespace of a cluster, and how to log in to it. Making one blocks."""

    def __init__(self, kubeconfig: Path | None, context: str | None, namespace: str) -> None:
        try:
            self._options = client_options(kubeconfig, context)
        except Exception as error:
            # A parser's message would quote the file, which holds credentials.
            cause = error if isinstance(error, ConfigError | OSError) else "it is not a kubeconfig"
            source = kubeconfig or os.environ.get("KUBECONFIG", "~/.kube/config")
            raise Refused(
                f"Can't log in to Kubernetes with {source}: {cause}. Run the gateway in a pod, "
                "or set box.providers.kubernetes.kubeconfig."
            ) from None
        self.server: str = self._options["base_url"]
        self._options["base_url"] = f"{self.server.rstrip('/')}/api/v1/namespaces/{namespace}"
        self._options["event_hooks"]["response"] = [_read_if_failed]

    @asynccontextmanager
    async def pods(self) -> AsyncIterator["Pods"]:
        """Yield a new client. Each box has its own, as one pool of every stream would be slow."""
        client = httpx2.AsyncClient(**self._options, timeout=_REQUEST_SECONDS)
        try:
            yield Pods(client)
        finally:
            with anyio.CancelScope(shield=True):
                await client.aclose()


class Pods:
    """The pods of one namespace. Methods raise a ToolError that has Kubernetes' own reason."""

    def __init__(self, client: httpx2.AsyncClient) -> None:
        self._client = client

    async def create(self, manifest: dict[str, Any], *, dry_run: bool = False) -> dict[str, Any]:
        """Return the pod as the cluster admitted it."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        response = await self._request("POST", "pods", query, manifest)
        with _translate_errors():
            return msgspec.json.decode(response.content, type=dict[str, Any])

    async def delete(self, name: str) -> None:
        await self._request("DELETE", f"pods/{name}", {}, tolerate=404)

    async def not_running(self) -> tuple[list[Pod], datetime]:
        """Every gateway's boxes that don't run, and the time by the cluster's clock."""
        query = {"labelSelector": "=".join(LABEL), "fieldSelector": "status.phase!=Running"}
        response = await self._request("GET", "pods", query)
        now = parsedate_to_datetime(response.headers["Date"])
        with _translate_errors():
            return msgspec.json.decode(response.content, type=_PodList).items, now

    async def last_warning(self, name: str) -> str | None:
        query = {"fieldSelector": f"involvedObject.name={name},type=Warning"}
        response = await self._request("GET", "events", query)
        with _translate_errors():
            events = msgspec.json.decode(response.content, type=EventList).items
        return quote(events[-1].reason, events[-1].message) if events else None

    async def watch(self, name: str, check: Callable[[Pod], Awaitable[T | None]]) -> T:
        """Show each state of a pod to `check`, and return its first answer."""
        query = {"watch": "true", "fieldSelector": f"metadata.name={name}"}
        timeout = httpx2.Timeout(_REQUEST_SECONDS, read=None)
        while True:
            with _translate_errors():
                async with self._client.stream("GET", "pods", params=query, timeout=timeout) as got:
                    if got.is_success:
                        async for line in got.aiter_lines():
                            change = msgspec.json.decode(line, type=_Change)
                            if change.type == "ERROR":
                                break
                            if answer := await check(msgspec.json.decode(change.object, type=Pod)):
                                return answer
                    elif got.status_code not in _TRY_AGAIN:
                        raise _failure(got)
            await anyio.sleep(1)  # the server ends watches when it likes

    @asynccontextmanager
    async def execute(self, name: str, command: list[str]) -> AsyncIterator[ExecStream]:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), "true")
        connection = self._client.websocket(
            f"pods/{name}/exec",
            params={"container": CONTAINER, "command": command, **streams},
            subprotocols=[SUBPROTOCOL],
            max_message_size_bytes=1024 * 1024,
            queue_size=8,
            keepalive_ping_timeout_seconds=_SECONDS_TO_ANSWER_A_PING,
        )
        async with AsyncExitStack() as stack:
            with _translate_errors():
                socket = await stack.enter_async_context(connection)
            yield await stack.enter_async_context(ExecStream(socket))

    async def _request(
        self, method: str, path: str, query: dict[str, str], body: object = None, tolerate: int = 0
    ) -> httpx2.Response:
        for attempt in range(_ATTEMPTS):
            await anyio.sleep(attempt)
            with _translate_errors():
                response = await self._client.request(method, path, params=query, json=body)
            if response.status_code not in _TRY_AGAIN:
                break
        if response.is_success or response.status_code == tolerate:
            return response
        raise _failure(response)


async def _read_if_failed(response: httpx2.Response) -> None:
    """Read an error's body, which holds the reason, even if the request was streamed."""
    if response.is_error:
        await response.aread()


def _failure(response: httpx2.Response) -> ToolError:
    status = ApiError(response=response).status
    message = f"Kubernetes says: {quote(None, status.message or response.reason_phrase)}"
    if "exceeded quota" in message:
        return OverLimit(message)
    lasting = response.is_client_error and response.status_code not in _TRY_AGAIN
    return Refused(message) if lasting else Unavailable(message)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except WebSocketUpgradeError as error:
        raise _failure(error.response) from None
    except ConfigError as error:
        raise Refused(f"Can't log in to Kubernetes: {error}") from None
    except (httpx2.HTTPError, OSError, msgspec.DecodeError) as error:
        cause = quote(type(error).__name__, str(error))
        raise Unavailable(f"No answer from the Kubernetes API server ({cause}).") from None
