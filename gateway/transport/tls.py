"""TLS, when `server.tls` asks for it."""

import ssl

from sandbox.config import ConfigFile


def tls_context(file: ConfigFile) -> ssl.SSLContext | None:
    tls = file.config.server.tls
    if tls is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate, key = file.resolve(tls.certificate), file.resolve(tls.key)
    try:
        context.load_cert_chain(certificate, key, password="")  # fail rather than prompt
    except OSError as error:
        raise file.error(
            ("server", "tls"),
            f"{certificate} and {key} must be a PEM certificate and its unencrypted key: {error}",
        ) from None
    return context
