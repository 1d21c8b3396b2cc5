"""Which addresses may be opened, and which of them lead to the session's box."""

import re
from urllib.parse import urlsplit

from sandbox.server.backends import InvalidParams, NotPermitted

_BOX_HOSTS = re.compile(r"(.+\.)?localhost\.?|127\.0\.0\.1|0\.0\.0\.0|::1?")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*):(?!\d+(?:[/?#]|$))", re.IGNORECASE)
# `/workspace/a.html`, `./a`, `dist/a.html` or `a.html`, but not `example.com/a.html`.
_PATH = re.compile(r"\.{0,2}/|(?!localhost/)[^./:]+/|[^/:]+\.(html?|svg)([?#]|$)")


def is_in_box(host: str) -> bool:
    return bool(_BOX_HOSTS.fullmatch(host))


def origin_of(url: str) -> str:
    """An HTTP URL's origin, spelled as Chromium does."""
    scheme, _, rest = url.lower().partition("://")
    host = rest.partition("/")[0].rpartition("@")[2]
    return f"{scheme}://{host.removesuffix(':443' if scheme == 'https' else ':80')}"


def complete(address: str) -> str:
    """Give an address its scheme, and refuse schemes that could expose the host."""
    address = address.strip()
    try:
        if scheme := _SCHEME.match(address):
            if scheme[1].lower() not in ("http", "https", "file", "data") and (
                address != "about:blank"
            ):
                raise NotPermitted(
                    f"{scheme[0][:50]} addresses can't be opened. "
                    "Use http:, https:, data: or a file in the workspace."
                )
            urlsplit(address)
            return address
        if _PATH.match(address):
            return f"file://{address}" if address.startswith("/") else f"file:{address}"
        if host := urlsplit(f"//{address}").hostname:
            return f"{'http' if is_in_box(host) else 'https'}://{address}"
    except ValueError:
        pass
    raise InvalidParams(f"{address[:200]!r} is not a URL.")
