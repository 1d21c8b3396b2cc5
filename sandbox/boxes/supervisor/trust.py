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
    bundle = f"{os.environ.get('TMPDIR') or '/dev/shm'}/.towline-authorities.pem"
    os.makedirs(os.path.dirname(bundle), exist_ok=True)
    with open(bundle, "wb") as output:
        output.write(b"\n".join(lists))
    os.chmod(bundle, 0o644)
    os.environ.update(dict.fromkeys(_VARIABLES, bundle), **env)
