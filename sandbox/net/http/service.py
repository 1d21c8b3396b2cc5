"""Calls an outside JSON API that the operator chose, and explains its refusals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from sandbox.net.egress import Egress
from sandbox.net.http.fetch import TRANSIENT, Reply, Request, fetch
from schemas.config import NetworkConfig, Seconds, Section
from schemas.errors import OverLimit, ToolError, Unavailable

Answer = TypeVar("Answer")
Retries = Annotated[int, Meta(ge=0, le=10)]

_MAX_ANSWER_BYTES = 4 * 2**20
_SPENT = ("not enough credits", "exceeded your current quota")  # Serper's 400, and OpenAI's 429
_BANNED = "limits violations"  # LibreTranslate's 403
_NEEDS_KEY = "to get an API key"  # LibreTranslate's 400


class Rejected(ToolError):
    """The service found fault with the request itself."""


class ServiceSettings(Section, frozen=True):
    """The settings that all services have. `url` replaces the provider's own base URL."""

    api_key: Annotated[str, Meta(pattern=r"^\s*[!-~]*\s*$")] = ""
    url: Annotated[str, Meta(pattern=r"^(https?://.+)?$")] = ""
    timeout: Seconds = 30
    retries: Retries = 2


class _ErrorBody(msgspec.Struct):
    message: str = ""
    error: "str | _ErrorBody" = ""  # OpenAI nests it


@dataclass(frozen=True)
class Service:
    """An outside API, as one section of the configuration sets it up."""

    name: str
    section: str
    settings: ServiceSettings
    #: What to do about an HTTP status, where this service means something unusual by it.
    cures: Mapping[int, str] = field(default_factory=dict)
    #: False for a service that counts throttled requests towards a ban.
    retries_throttling: bool = True

    def key(self) -> str:
        if key := self.settings.api_key.strip():
            return key
        raise Unavailable(f"{self.name} needs a key: set {self.section}.api_key in the config.")

    def url(self, path: str, default_base: str = "") -> str:
        if base := self.settings.url or default_base:
            base, mark, query = base.partition("?")  # such as Azure's `api-version`
            return base.rstrip("/").removesuffix(path) + path + mark + query
        raise Unavailable(f"{self.name} needs an address: set {self.section}.url in the config.")

    async def post(
        self,
        url: str,
        body: bytes,
        shape: type[Answer],
        headers: Mapping[str, str] | None = None,
    ) -> Answer:
        """Send `body`, which is JSON unless `headers` say otherwise, and decode the answer."""
        headers = {"Content-Type": "application/json", **(headers or {})}
        retry_on = TRANSIENT if self.retries_throttling else TRANSIENT - {429}
        request = Request(
            url=url, headers=headers, body=body, max_bytes=_MAX_ANSWER_BYTES, retry_on=retry_on
        )
        reply = await fetch(_unrestricted(), request, self.settings.retries)
        if reply.status != 200:
            raise self._explain(reply)
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except (msgspec.DecodeError, RecursionError):
            raise ToolError(
                f"The answer is not what {self.name} sends. Check {self.section}.url."
            ) from None

    def _explain(self, reply: Reply) -> ToolError:
        message = self._error_message(reply)
        said = f"HTTP {reply.status}: {message}" if message else f"HTTP {reply.status}"
        if reply.status in (402, 456) or any(words in message.lower() for words in _SPENT):
            return OverLimit(
                f"The {self.name} quota is spent ({said}). The operator must add more."
            )
        cure = self.cures.get(reply.status)
        if reply.status in (429, 529) or _BANNED in message:
            when = f"in {reply.retry_after:.0f} s" if reply.retry_after else "later"
            cure = cure or f"Try again {when}."
            return OverLimit(f"{self.name} is throttling requests ({said}). {cure}")
        if reply.status in (401, 403) or _NEEDS_KEY in message:
            cure = cure or f"The key is wrong or missing: check {self.section}.api_key."
            return Unavailable(f"{self.name} refused the request ({said}). {cure}")
        if reply.status >= 500:
            return ToolError(f"{self.name} is having trouble ({said}). Try again later.")
        return Rejected(f"{self.name} rejected the request ({said}).")

    def _error_message(self, reply: Reply) -> str:
        try:
            body = msgspec.json.decode(reply.body, type=_ErrorBody)
        except (msgspec.DecodeError, RecursionError):
            return ""
        error = body.error
        text = body.message or (error if isinstance(error, str) else error.message)
        if key := self.settings.api_key.strip():
            text = text.replace(key, "[key]")
        return text[:300]


@cache
def _unrestricted() -> Egress:
    """A policy of any address: the operator wrote the URL, and no caller can change it."""
    return Egress(NetworkConfig(allow=("0.0.0.0/0", "::/0"), proxy_resolves_names=True))
