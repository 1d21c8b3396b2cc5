"""The process's list of secrets, which are blanked out of logs and error messages."""

from collections.abc import Iterable

#: Replacing a shorter secret would garble ordinary words, and so give it away.
_MIN_SECRET_CHARS = 6

_secrets: list[str] = []  # longest first, as one may contain another


def keep_secret(secrets: Iterable[str]) -> None:
    """Add texts to the list that `redact` replaces."""
    long_enough = (secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARS)
    _secrets[:] = sorted({*_secrets, *long_enough}, key=len, reverse=True)


def redact(text: str) -> str:
    """Return the text with `[secret]` in place of each known secret."""
    for secret in _secrets:
        text = text.replace(secret, "[secret]")
    return text
