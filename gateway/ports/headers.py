"""How a preview rewrites the heads of requests and responses.

Development servers refuse host names that they don't know, so by default the app is shown
`http://localhost:PORT` wherever the browser named a preview, and the reverse in its answers.
"""

import re
from http import HTTPStatus

import h11

from gateway.ports.previews import Preview, Previews
from gateway.transport.http import Rejection, Request
from sandbox.net.egress.messages import Headers, headers_to_forward

#: What proxies say of the visitor, and `Expect`, which the listener answers itself.
_DROPPED_FROM_REQUESTS = re.compile(
    rb"host|expect|forwarded|x-forwarded-.*|x-real-ip|true-client-ip|cf-connecting-ip|towline-.*",
    re.I,
)
#: What forbids framing, what nginx would obey, and what would reach other previews' cookies.
_DROPPED_FROM_RESPONSES = re.compile(rb"x-frame-options|x-accel-.*|clear-site-data|date", re.I)
_DEFAULTS = {
    b"referrer-policy": b"same-origin",  # the host name is the secret
    b"origin-agent-cluster": b"?1",  # so that `document.domain` joins no two previews
    b"x-accel-buffering": b"no",
}
_LOCAL_URL = re.compile(rb"http://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):([0-9]{1,5})\b")
_ORIGIN = re.compile(rb"\w+://[^/]*")
_FRAME_ANCESTORS = re.compile(rb"(?:^|(?<=[;,]))\s*frame-ancestors\b[^;,]*;?", re.I)
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.I)
_COOKIE_CONTEXT = re.compile(rb";\s*(?:samesite\s*=[^;]*|(?:secure|partitioned)\s*(?=;|$))", re.I)


def request_for_app(request: Request, preview: Preview, previews: Previews) -> h11.Request:
    """The head to send into the box. Raises Rejection if another session's page sent it."""
    scheme, _, host = preview.url.encode().partition(b"://")
    if preview.keep_host:
        headers = [(b"Host", host), (b"X-Forwarded-Proto", scheme)]
    else:
        headers = [(b"Host", b"localhost:%d" % preview.port)]
    for name, value in headers_to_forward(request.head):
        if name.lower() in (b"origin", b"referer"):
            value = _as_the_app_knows_it(value, preview, previews)
        if not _DROPPED_FROM_REQUESTS.fullmatch(name):
            headers.append((name, value))
    return h11.Request(method=request.head.method, target=request.head.target, headers=headers)


def headers_for_visitor(
    response: h11.Response | h11.InformationalResponse,
    request: Request,
    exposed: dict[int, Preview],
) -> Headers:
    """An app's response headers, as they are passed on. `exposed` are its session's previews."""
    headers = []
    for name, value in headers_to_forward(response):
        match name.lower():
            case b"location" | b"access-control-allow-origin":
                local = _LOCAL_URL.match(value)
                if local and (preview := exposed.get(int(local[1]))):
                    value = preview.url.encode() + value[local.end() :]
            case b"content-security-policy":
                value = _FRAME_ANCESTORS.sub(b"", value).strip()
            case b"set-cookie":
                value = _cookie(value, request)
        if not _DROPPED_FROM_RESPONSES.fullmatch(name):
            headers.append((name, value))
    present = {name.lower() for name, _ in headers}
    return headers + [header for header in _DEFAULTS.items() if header[0] not in present]


def _as_the_app_knows_it(url: bytes, preview: Preview, previews: Previews) -> bytes:
    """Rewrite the address of the page that made a request, if that page is a preview."""
    address = url.decode("latin-1")
    if not previews.label_in(address):
        return url
    page = previews.find(address)
    if page is None or page.live is not preview.live:
        raise Rejection(HTTPStatus.FORBIDDEN, "A preview can't reach another session's preview.")
    return url if preview.keep_host else _ORIGIN.sub(b"http://localhost:%d" % page.port, url, 1)


def _cookie(cookie: bytes, request: Request) -> bytes:
    """Keep a cookie to its own preview, and make it work in another site's frame."""
    cookie = _COOKIE_DOMAIN.sub(b"", cookie)
    # Browsers send this header only to origins from which they would take a `Secure` cookie.
    if "Sec-Fetch-Site" not in request.headers:
        return cookie
    return _COOKIE_CONTEXT.sub(b"", cookie) + b"; SameSite=None; Secure; Partitioned"
