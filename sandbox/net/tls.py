"""TLS for outgoing connections, accepting the certificates that curl and kubectl accept."""

import ssl
from functools import cache
from os import PathLike


def client_context(
    cafile: str | PathLike[str] | None = None, cadata: str | None = None
) -> ssl.SSLContext:
    """A context that verifies servers, by these authorities or else the system's. This blocks."""
    return relaxed(ssl.create_default_context(cafile=cafile, cadata=cadata))


@cache
def public_context() -> ssl.SSLContext:
    """The context for servers on the web. The first call blocks."""
    import certifi

    # The system's authorities include a company's own; certifi's serve where the system has none.
    context = client_context()
    context.load_verify_locations(certifi.where())
    return context


def relaxed(context: ssl.SSLContext) -> ssl.SSLContext:
    """Turn off the checks of a certificate's form that Python 3.13 turned on.

    They refuse the authorities of many clusters and company proxies, say for having no key usage.
    Signatures, dates and names are still verified.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
