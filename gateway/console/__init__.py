"""The files that the gateway serves over plain HTTP: the console and the JavaScript client.

They hold no secret, so they need no token. A URL's path is a file's path under `static/`.
"""

from functools import cache
from pathlib import Path

STATIC = Path(__file__).parent / "static"

#: Nothing inline and nothing from elsewhere. Trusted Types makes the browser itself refuse to
#: parse a string as HTML, so an agent's output can only ever be text.
POLICY = "; ".join(
    [
        "default-src 'none'",
        "script-src 'self'",
        "style-src 'self'",
        "font-src 'self'",
        "img-src 'self' data:",
        "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    ]
)

_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".mjs": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".ts": "application/typescript; charset=utf-8",
    ".txt": "text/plain; charset=utf-8",
    ".woff2": "font/woff2",
}
#: A page on another origin may import these.
_SHARED = ("/towline.js", "/towline.d.ts")


def console_file(path: str, previews: str | None) -> tuple[bytes, dict[str, str]] | None:
    """Return the body and the headers of the file at this path, if there is one.

    Args:
        previews: The pattern of previews' origins, which are all that the page may frame.
    """
    file = _files().get("/index.html" if path == "/" else path)
    if file is None:
        return None
    headers = {
        "Content-Type": _TYPES[file.suffix],
        "Cache-Control": "no-cache",
        "Content-Security-Policy": f"{POLICY}; frame-src {previews}" if previews else POLICY,
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
    if path in _SHARED:
        headers["Access-Control-Allow-Origin"] = "*"
    return _content(file), headers


@cache
def _files() -> dict[str, Path]:
    """A request's path is only ever a key here, so it can name nothing else on the disk."""
    found = (file for file in STATIC.rglob("*") if file.suffix in _TYPES)
    return {f"/{file.relative_to(STATIC).as_posix()}": file for file in found}


@cache
def _content(file: Path) -> bytes:
    return file.read_bytes()
