"""Which secrets go to which hosts, and putting them into a request's headers."""

import base64
import binascii
from collections.abc import Mapping
from contextlib import suppress

from sandbox.net.egress.addresses import Host
from sandbox.net.egress.messages import Headers
from sandbox.net.egress.policy import Rule
from schemas.config import Secret
from schemas.errors import InvalidParams

MAX_SECRETS = 64


def placeholder(name: str) -> str:
    """What a box holds in place of a secret.

    It is the same in every session, so that files which hold it work in forks and workspaces.
    """
    return f"towline-secret-{name}-placeholder"


class Secrets:
    """Some secrets, by name. It never changes, so sessions can share one."""

    def __init__(self) -> None:
        self._secrets: dict[str, tuple[bytes, list[Rule]]] = {}

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def plus(self, secrets: Mapping[str, Secret]) -> "Secrets":
        """These and some more, which replace any of the same name. Raises InvalidParams."""
        both = Secrets()
        both._secrets = self._secrets | {
            name: (secret.value.strip().encode(), [_parse(name, host) for host in secret.hosts])
            for name, secret in secrets.items()
        }
        if len(both._secrets) > MAX_SECRETS:
            raise InvalidParams(f"A session may have {MAX_SECRETS} secrets.")
        return both

    @property
    def variables(self) -> dict[str, str]:
        """The placeholders, by the names of the secrets."""
        return {name: placeholder(name) for name in self._secrets}

    def for_host(self, host: Host, port: int) -> dict[bytes, bytes]:
        """The values that may be sent to a host, by their placeholders."""
        return {
            placeholder(name).encode(): value
            for name, (value, rules) in self._secrets.items()
            if any(rule.matches(host, port) for rule in rules)
        }


def fill_in(headers: Headers, values: Mapping[bytes, bytes]) -> tuple[Headers, list[bytes]]:
    """Replace placeholders in headers. Also return the Basic credentials that now hold a value."""

    def replace(text: bytes) -> bytes:
        for stand_in, value in values.items():
            text = text.replace(stand_in, value)
        return text

    filled, credentials = [], []
    for name, text in headers:
        scheme, _, encoded = text.partition(b" ")
        if name.lower() == b"authorization" and scheme.lower() == b"basic":
            with suppress(binascii.Error):
                plain = base64.b64decode(encoded.strip(), validate=True)
                if (login := replace(plain)) != plain:
                    credentials.append(base64.b64encode(login))
                    text = b"Basic " + credentials[-1]
        filled.append((name, replace(text)))
    return filled, credentials


def _parse(name: str, entry: str) -> Rule:
    try:
        return Rule.parse(entry)
    except ValueError:
        raise InvalidParams(
            f"The `hosts` of the secret {name} must be like example.com, *.example.com or "
            "example.com:443."
        ) from None
