"""Reading config.json: comments, `${VAR}` and errors that point at the mistake."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs

from schemas.config import Config
from schemas.errors import ConfigError

T = TypeVar("T")
JsonPath = tuple[str | int, ...]

MAX_FILE_BYTES = 4 * 1024 * 1024

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-([^{}]*))?\})?")
_SECRET_NAME = re.compile(r"key$|token|secret|passw|passphrase|credential|authorization", re.I)
_VARIABLE_NAME = re.compile(r"_[A-Z0-9_]+")


@dataclass
class ConfigFile:
    """A checked configuration, and what was learned in reading it."""

    path: Path
    config: Config = field(default_factory=Config)
    #: The environment variables that it uses and that aren't set, by where each is used.
    unset: dict[JsonPath, str] = field(default_factory=dict)
    #: Values whose key or variable is named like a secret.
    secrets: set[str] = field(default_factory=set)

    def error(self, where: JsonPath, cause: str) -> ConfigError:
        """Return an error that names this file and a setting in it."""
        return ConfigError(f"{self.path}: {_format_path(where)}: {cause}")

    def convert(self, value: object, shape: type[T], where: JsonPath) -> T:
        """Check one section. Lax, because a `${VAR}` can only stand in a string."""
        try:
            return msgspec.convert(value, shape, strict=False)
        except msgspec.ValidationError as error:
            cause, _, inner = str(error).partition(" - at `$")
            raise ConfigError(f"{self.path}: {_format_path(where)}{inner[:-1]}: {cause}") from None

    def missing_variable(self, *section: str) -> str | None:
        """Say which variable the section needs and the environment lacks, if any."""
        for where, variable in self.unset.items():
            if where[: len(section)] == section:
                return (
                    f"set the environment variable {variable}, which {_format_path(where)} in the "
                    "configuration needs, and start the gateway again"
                )
        return None

    def holds_secret(self, value: object) -> bool:
        """Whether a part of the file has a secret in it. Flags such as `false` don't count."""
        if isinstance(value, dict | list):
            return any(map(self.holds_secret, value.values() if isinstance(value, dict) else value))
        return any(len(secret) > len("false") and secret in str(value) for secret in self.secrets)

    def resolve(self, path: str) -> Path:
        """Find a path that the file names: relative ones start beside the file."""
        return self.path.parent / Path(path).expanduser()

    @property
    def storage_directory(self) -> Path:
        """The folder that `storage.path` names. It may not exist yet."""
        path = self.config.storage.path
        return self.resolve(path) if path else platformdirs.user_data_path("towline")


def load_config(path: Path, environ: Mapping[str, str] = os.environ) -> ConfigFile:
    """Read and check a configuration file. Raises ConfigError."""
    file = ConfigFile(path.absolute())
    try:
        document = _expand(_parse(file), (), file, environ)
    except RecursionError:
        raise ConfigError(f"{file.path}: nested too deeply") from None
    for section in ("server", "box", "storage", "history", "plugins"):
        if advice := file.missing_variable(section):
            raise ConfigError(f"{file.path}: {advice}")
    # msgspec reports a mistake inside a dict without its key, so entries are checked one by one.
    for where, entry, shape in _entries(document):
        file.convert(entry, shape, where)
    file.config = file.convert(document, Config, ())
    return file


def _parse(file: ConfigFile) -> object:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members and not key.startswith(("_", "$")):
                raise ValueError(f'the key "{key}" appears twice in one object')
            members[key] = value
        return members

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        with file.path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"larger than {MAX_FILE_BYTES} bytes")
        return json.loads(content, object_pairs_hook=without_duplicates, parse_constant=refuse)
    except OSError as error:
        raise ConfigError(f"{file.path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{file.path}: line {error.lineno}, column {error.colno}: not JSON: {error.msg}. "
            'JSON has no trailing commas or // comments; a key such as "_note" is a comment.'
        ) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file.path}: byte {error.start} is not UTF-8; save as UTF-8") from None
    except ValueError as error:
        raise ConfigError(f"{file.path}: {error}") from None


def _expand(value: object, where: JsonPath, file: ConfigFile, environ: Mapping[str, str]) -> Any:
    """Drop comments and substitute variables, noting unset ones and secrets."""
    if isinstance(value, dict):
        return {
            key: _expand(member, (*where, key), file, environ)
            for key, member in value.items()
            if not _is_comment(key, where)
        }
    if isinstance(value, list):
        return [_expand(item, (*where, index), file, environ) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def note_secret(name: object, text: str) -> None:
        if _SECRET_NAME.search(str(name)):
            file.secrets.add(text)

    def substitute(reference: re.Match[str]) -> str:
        variable, default = reference.groups()
        if reference[0] == "$${":
            return "${"
        if variable is None:
            raise file.error(where, "write ${VAR}, ${VAR:-default}, or $${ for a literal ${")
        note_secret(variable, environ.get(variable, ""))
        if default is not None:
            return environ.get(variable) or default
        if variable not in environ:
            file.unset.setdefault(where, variable)
        return environ.get(variable, "")

    text = _REFERENCE.sub(substitute, value)
    if where and where != ("server", "tls", "key"):
        is_for_boxes = where[-3::2] == ("secrets", "value")
        note_secret("secret" if is_for_boxes else where[-1], text)
    return text


def _is_comment(key: str, where: JsonPath) -> bool:
    if (where == ("box", "env") or where[-1:] == ("secrets",)) and _VARIABLE_NAME.fullmatch(key):
        return False  # _JAVA_OPTIONS is a variable
    return key.startswith(("_", "$"))


def _entries(
    value: object, shape: Any = Config, where: JsonPath = ()
) -> Iterator[tuple[JsonPath, object, Any]]:
    """Yield each entry of each section that maps names of the operator's choice to values."""
    if not isinstance(value, dict):
        return
    if isinstance(shape, type) and issubclass(shape, msgspec.Struct):
        for member in msgspec.structs.fields(shape):
            yield from _entries(value.get(member.name), member.type, (*where, member.name))
    elif getattr(shape, "__origin__", None) is dict:
        for name, entry in value.items():
            yield (*where, name), entry, shape.__args__[1]


def _format_path(where: JsonPath) -> str:
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in where)
