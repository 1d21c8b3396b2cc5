"""Which parameters may hold a password, and so stay out of the audit log and of watchers' sight."""

from collections.abc import Iterable

from schemas.rpc import Params

#: Methods that type, set a clipboard or carry credentials.
PRIVATE_METHODS = frozenset(
    {
        "bash:input",
        "browser:dialog",
        "browser:import_state",
        "browser:press",
        "browser:type",
        "session:open",
        "vm:clipboard",
        "vm:key",
        "vm:key_down",
        "vm:key_up",
        "vm:type",
    }
)
#: Their parameters and options that say where, not what. Any other is hidden, even if misspelt.
_PUBLIC_NAMES = frozenset(
    {"job", "ref", "selector", "path", "resource", "image", "checkpoint", "workspace"}
)
_HIDDEN = "[hidden]"


def hide_values(params: Params, names: Iterable[str]) -> dict[str, object]:
    """Return a private method's params with their values hidden. `names` name positional ones."""
    named = params if isinstance(params, dict) else dict(zip(names, params, strict=False))
    shown = _hide_members(named)
    if isinstance(options := named.get("options"), dict):
        shown["options"] = _hide_members(options)
    return shown


def _hide_members(members: dict[str, object]) -> dict[str, object]:
    return {
        name: value if name in _PUBLIC_NAMES or isinstance(value, bool | None) else _HIDDEN
        for name, value in members.items()
    }
