"""The certificate authority by which the gateway opens a box's TLS. Only boxes trust it.

Its key is made at first need, is never written down, and ends with the process.
"""

import os
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sandbox.net.egress.addresses import Host

_PEM = serialization.Encoding.PEM
_LIFETIME = timedelta(days=3650)
_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Towline secrets")])
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)

_key = ec.generate_private_key(ec.SECP256R1())


@cache
def certificates() -> tuple[bytes, bytes]:
    """The authority's certificate, and the public ones for a box that has none. This blocks."""
    certificate = (
        _builder(_NAME, _key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
        .sign(_key, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM), Path(certifi.where()).read_bytes()


@lru_cache(maxsize=256)
def server_context(host: Host) -> ssl.SSLContext:
    """A context that answers as `host`. This blocks."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
    certificate = (
        _builder(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, str(host)[:64])]), key)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(_key.public_key()), critical=False
        )
        .sign(_key, hashes.SHA256())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # The `ssl` module takes a key only from a file, so it gets an encrypted one.
    password = os.urandom(32).hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile() as file:
        file.write(certificate.public_bytes(_PEM))
        file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context


def _builder(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .issuer_name(_NAME)
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # a remote box's clock may be behind
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
