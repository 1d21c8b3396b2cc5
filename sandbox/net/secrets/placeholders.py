"""Which secrets go to which hosts, and putting them into a request's headers."""

import base64
import binascii
import re
from collections.abc import Mapping
from contextlib import suppress

from sandbox.net.egress.addresses import Host
from sandbox.net.egress.messages import Headers
from sandbox.net.egress.policy import Rule
from schemas.config import Secret
from schemas.errors import InvalidParams

MAX_SECRETS = 64
#: What the values in one request may come to.
MAX_FILLED_BYTES = 128 * 1024

_PLACEHOLDER = re.compile(rb"towline-secret-\w+-placeholder")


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
        # In the order that `Scrubber` needs: new ones last, and each before any that it contains.
        both._secrets = {name: kept for name, kept in self._secrets.items() if name not in secrets}
        for name, secret in sorted(secrets.items(), key=lambda each: -len(each[1].value.strip())):
            rules = [_parse(name, host) for host in secret.hosts]
            both._secrets[name] = secret.value.strip().encode(), rules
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


def fill_in(headers: Headers, values: Mapping[bytes, bytes]) -> tuple[Headers, bytes]:
    """Replace placeholders in headers. Also return the Basic login, if it now holds a value."""
    room = MAX_FILLED_BYTES

    def value_of(match: re.Match[bytes]) -> bytes:
        nonlocal room
        room -= len(values.get(match[0], b""))
        if room < 0:
            raise InvalidParams(f"A request's secrets may come to {MAX_FILLED_BYTES // 1024} KiB.")
        return values.get(match[0], match[0])

    filled, login = [], b""
    for name, text in headers:
        scheme, _, encoded = text.partition(b" ")
        if name.lower() == b"authorization" and scheme.lower() == b"basic" and not login:
            with suppress(binascii.Error):
                plain = base64.b64decode(encoded.strip(), validate=True)
                if (replaced := _PLACEHOLDER.sub(value_of, plain)) != plain:
                    login, text = replaced, b"Basic " + base64.b64encode(replaced)
        filled.append((name, _PLACEHOLDER.sub(value_of, text)))
    return filled, login


def _parse(name: str, entry: str) -> Rule:
    try:
        return Rule.parse(entry)
    except ValueError:
        raise InvalidParams(
            f"The `hosts` of the secret {name} must be like example.com, *.example.com or "
            "example.com:443."
        ) from None
