"""Making a box's programs trust the authority by which the gateway opens TLS for secrets."""

from __future__ import annotations

import os

from sandbox.in_box import Channel

#: Where Debian, Red Hat and Alpine keep their authorities.
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE"),
)


async def trust(channel: Channel, authority: bytes, public: bytes, env: dict[str, str]) -> None:
    """Point programs at a file of all that they trusted and `authority`, and add to their `env`.

    Args:
        public: The authorities to trust if the box has no list of its own.
    """
    named = {os.environ.get(name, "") for name in _VARIABLES}
    own = [path for path in _BUNDLES if os.path.isfile(path)][:1]
    lists = [authority] if own else [authority, public]
    for path in filter(os.path.isfile, {*own, *named}):
        with open(path, "rb") as file:
            lists.append(file.read())
    # /dev/shm is in no checkpoint. An unconfined box shares that, but has a TMPDIR of its own.
    folder = os.environ.get("TMPDIR") or "/dev/shm"
    os.makedirs(folder, exist_ok=True)
    bundle = _write(f"{folder}/.towline-authorities.pem", b"\n".join(lists))
    os.environ.update(dict.fromkeys(_VARIABLES, bundle), **env)
    # Where wget is built on GnuTLS, as in Debian, it heeds none of those.
    settings = _write(f"{folder}/.towline-wgetrc", b"ca_certificate = %s\n" % os.fsencode(bundle))
    os.environ.setdefault("SYSTEM_WGETRC", settings)


def _write(path: str, content: bytes) -> str:
    """Write a file that all of the box's users can read, and return its path."""
    with open(path, "wb") as file:
        file.write(content)
    os.chmod(path, 0o644)
    return path
