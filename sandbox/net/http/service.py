"""Calls an outside JSON API that the operator chose, and explains its refusals."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from sandbox.net.egress import Egress
from sandbox.net.http.fetch import Reply, Request, fetch
from schemas.config import NetworkConfig, Seconds, Section
from schemas.errors import OverLimit, ToolError, Unavailable

Answer = TypeVar("Answer")
Retries = Annotated[int, Meta(ge=0, le=10)]

_MAX_ANSWER_BYTES = 4 * 2**20
_SPENT = ("not enough credits", "exceeded your current quota")  # Serper's 400, and OpenAI's 429


class ServiceSettings(Section, frozen=True):
    """What every service needs. `url` replaces the provider's own base URL."""

    api_key: Annotated[str, Meta(pattern=r"^\s*[!-~]*\s*$")] = ""
    url: Annotated[str, Meta(pattern=r"^(https?://.+)?$")] = ""
    timeout: Seconds = 30
    retries: Retries = 2


class _Complaint(msgspec.Struct):
    message: str = ""
    error: "str | _Complaint" = ""  # OpenAI nests it


@dataclass(frozen=True)
class Service:
    """A provider as one section of `apis` sets it up."""

    name: str
    section: str
    settings: ServiceSettings
    forbidden_means: str = ""

    def key(self) -> str:
        if key := self.settings.api_key.strip():
            return key
        raise Unavailable(f"{self.name} needs a key: set {self.section}.api_key in the config.")

    def url(self, path: str, default_base: str = "") -> str:
        if base := self.settings.url or default_base:
            return base.rstrip("/").removesuffix(path) + path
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
        request = Request(url=url, headers=headers, body=body, max_bytes=_MAX_ANSWER_BYTES)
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
        complaint = self._complaint(reply)
        said = f"HTTP {reply.status}: {complaint}" if complaint else f"HTTP {reply.status}"
        if reply.status in (402, 456) or any(words in complaint.lower() for words in _SPENT):
            return OverLimit(
                f"The {self.name} quota is spent ({said}). The operator must add more."
            )
        if reply.status in (401, 403):
            cure = self.forbidden_means or f"The key is wrong: check {self.section}.api_key."
            return Unavailable(f"{self.name} refused the request ({said}). {cure}")
        if reply.status in (429, 529):
            when = f"in {reply.retry_after:.0f} s" if reply.retry_after else "shortly"
            return OverLimit(f"{self.name} is throttling requests ({said}). Try again {when}.")
        if reply.status >= 500:
            return ToolError(f"{self.name} is having trouble ({said}). Try again later.")
        return ToolError(f"{self.name} rejected the request ({said}).")

    def _complaint(self, reply: Reply) -> str:
        try:
            complaint = msgspec.json.decode(reply.body, type=_Complaint)
        except (msgspec.DecodeError, RecursionError):
            return ""
        error = complaint.error
        text = complaint.message or (error if isinstance(error, str) else error.message)
        if key := self.settings.api_key.strip():
            text = text.replace(key, "[key]")
        return text[:300]


@cache
def _unrestricted() -> Egress:
    """The operator wrote the URL and no caller can change it, so it may be anywhere."""
    return Egress(NetworkConfig(allow=("0.0.0.0/0", "::/0"), proxy_resolves_names=True))
