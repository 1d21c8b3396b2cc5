"""Filling the registry from a configuration: built-ins, plugins and their settings."""

import ast
import importlib
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType

from sandbox.config import ConfigFile, JsonPath
from sandbox.server.backends import tools as api_tools
from sandbox.server.backends.base import Backend
from sandbox.server.core.backend_host import BackendHost
from sandbox.server.core.decorators import marked_methods
from sandbox.server.core.registry import RegisteredTool, Registry
from sandbox.server.core.tool import Tool
from schemas.config import ResourceConfig
from schemas.errors import ConfigError

_OUR_PACKAGES = ("gateway", "sandbox", "schemas")
_OUR_FOLDER = Path(__file__).resolve().parents[3]
_RESOURCES = "sandbox.server.backends.resources"
BUILT_IN_RESOURCES = {
    "bash": f"{_RESOURCES}.bash.BashBackend",
    "file": f"{_RESOURCES}.files.FileBackend",
    "code": f"{_RESOURCES}.code_executor.CodeBackend",
    "browser": f"{_RESOURCES}.browser.BrowserBackend",
    "vm": f"{_RESOURCES}.vm.VmBackend",
    "rag": f"{_RESOURCES}.rag.RagBackend",
}

#: The modules of `api_tools` that each section of `apis` brings with it.
BUILT_IN_APIS = {
    "websearch": ("websearch", "visit"),
    "visit": ("visit",),
    "translate": ("translate",),
}
#: The section of `apis` that each built-in API tool needs.
_API_SECTIONS = {"search": "websearch", "visit": "visit", "translate": "translate"}


def load_registry(file: ConfigFile) -> Registry:
    """Import what the file names and prepare its tools. Any mistake raises ConfigError."""
    if str(file.path.parent) not in sys.path:
        # Last, so that a stray file beside the configuration can't shadow a library.
        sys.path.append(str(file.path.parent))
    for index, plugin in enumerate(file.config.plugins):
        _import(plugin, file, ("plugins", index))
    registry = Registry()
    for key, resource in file.config.resources.items():
        if resource.enabled:
            _add_backend(registry, key, resource, file)
    _add_api_tools(registry, file)
    registry.left_out = _left_out(registry, file)
    return registry


def _left_out(registry: Registry, file: ConfigFile) -> dict[str, str]:
    """Say how to add each built-in resource and API tool that isn't served."""
    cures = {}
    for name in BUILT_IN_RESOURCES.keys() - registry.hosts.keys():
        is_listed = name in file.config.resources
        step = f"enable `resources.{name}`" if is_listed else f'add "{name}": {{}} to `resources`'
        cures[f"{name}:"] = f"The resource {name} isn't configured. An operator can {step}"
    for name in _API_SECTIONS.keys() - {entry.tool.name for entry in registry.entries}:
        cures[name] = f"It isn't configured. An operator can add `apis.{_API_SECTIONS[name]}`"
    return {name: f"{cure} in config.json." for name, cure in cures.items()}


def _add_backend(registry: Registry, key: str, resource: ResourceConfig, file: ConfigFile) -> None:
    where = ("resources", key)
    backend_class = _find_class(key, resource, file)
    name = backend_class.name or key
    problem = file.missing_variable(*where)

    # Made in two steps, so that a plugin's `__init__` takes no arguments and has its settings.
    backend = backend_class.__new__(backend_class)
    section = "config" if resource.mcp is None else "mcp"
    backend.config, backend.config_directory = getattr(resource, section), file.path.parent
    backend.storage_directory = file.storage_directory
    backend.storage_reserve_mb = file.config.storage.reserve_mb
    if resource.description:
        backend.description = resource.description
    if problem is None:
        shape = backend_class.Settings
        backend.settings = shape and file.convert(backend.config, shape, (*where, section))
        try:
            backend_class.__init__(backend)
        except Exception as error:
            raise file.error(where, _describe(error)) from None

    host = BackendHost(name, backend, registry, problem)
    try:
        registry.add_host(host)
        for attribute, mark in marked_methods(backend_class).items():
            host.add_tool(mark, getattr(backend, attribute))
    except ConfigError as error:
        raise file.error(where, str(error)) from None


def _find_class(key: str, resource: ResourceConfig, file: ConfigFile) -> type[Backend]:
    if resource.mcp is not None:
        return _mcp_class(key, resource, file)
    where = ("resources", key, "backend_class")
    path = resource.backend_class or BUILT_IN_RESOURCES.get(key)
    if path is None:
        built_in = ", ".join(BUILT_IN_RESOURCES)
        raise file.error(where, f"needed for any resource that isn't built in ({built_in})")
    module, _, name = path.rpartition(".")
    if not module:
        raise file.error(where, f"write it as module.{name}")
    found = getattr(_import(module, file, where), name, None)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise file.error(where, f"{module} has no Backend class named {name}")
    return found


def _mcp_class(key: str, resource: ResourceConfig, file: ConfigFile) -> type[Backend]:
    from sandbox.server.backends.resources.mcp import McpBackend

    where, section = ("resources", key, "mcp"), resource.mcp or {}
    if resource.backend_class or resource.config:
        raise file.error(where, "it takes the place of `backend_class` and `config`")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,31}", key):
        raise file.error(where, "name it with a letter, and up to 31 more letters, digits, _ or -")
    if section.get("scope") == "box" and file.holds_secret(section):
        raise file.error(
            where,
            "this holds a secret, which any program in the box could read. "
            "Leave `scope` out, to run the server on the gateway's host",
        )
    return type("McpBackend", (McpBackend,), {"name": key})


def _add_api_tools(registry: Registry, file: ConfigFile) -> None:
    apis = file.config.apis
    listed = {
        _import(f"{api_tools.__name__}.{module}", file, ("apis", key)).__name__
        for key in apis
        for module in BUILT_IN_APIS.get(key, ())
    }
    ours = f"{api_tools.__name__}."
    plugins = [api for api in api_tools.registered if not api.function.__module__.startswith(ours)]
    replaced = {api.name for api in plugins}
    served = plugins + [
        api
        for api in api_tools.registered
        if api.function.__module__ in listed and api.name not in replaced
    ]
    for key in apis.keys() - {api.config_key for api in served}:
        raise file.error(
            ("apis", key),
            f"no tool reads this section. Built in are {', '.join(BUILT_IN_APIS)}; "
            "a module of your own must be named in `plugins`",
        )
    for api in served:
        config = apis.get(api.config_key, {})
        problem = file.missing_variable("apis", api.config_key)
        if api.settings and problem is None:
            file.convert(config, api.settings, ("apis", api.config_key))
        try:
            if ":" in api.name or "." in api.name:
                raise ConfigError(
                    f"The API tool {api.name!r} must be a bare action, without : or ."
                )
            tool = Tool(api.name, api.function, config=config, **api.traits)
            registry.add(RegisteredTool(tool, problem=problem))
        except ConfigError as error:
            raise ConfigError(f"{api.function.__module__}: {error}") from None


def _import(module: str, file: ConfigFile, where: JsonPath) -> ModuleType:
    if clash := _find_clash(module, file.path.parent, set()):
        name = clash.name.removesuffix(".py")
        raise file.error(where, f"Towline has its own module named {name}; rename {clash}")
    try:
        imported = importlib.import_module(module)
    except Exception as error:
        raise file.error(where, f"can't import {module}: {_describe(error)}") from None
    beside = file.path.parent / f"{module}.py"
    if beside.exists() and Path(imported.__file__ or "").resolve() != beside.resolve():
        raise file.error(where, f"an installed module is also named {module}; rename {beside}")
    return imported


def _find_clash(module: str, folder: Path, seen: set[str]) -> Path | None:
    """Follow imports through the modules in `folder`, to one that a package of ours would hide.

    The source is read rather than run, so that an import inside a function is found too.
    """
    path = folder.joinpath(*module.split("."))
    source = next((p for p in (path / "__init__.py", Path(f"{path}.py")) if p.is_file()), None)
    if source is None or module in seen:
        return None
    seen.add(module)
    if module.partition(".")[0] in _OUR_PACKAGES:
        is_ours = folder.resolve() == _OUR_FOLDER
        return None if is_ours else folder / source.relative_to(folder).parts[0]
    try:
        tree = ast.parse(source.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None  # importing it will say what is wrong
    package = source.parent.relative_to(folder).parts
    imported = [".".join(package)] if package else []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            parent = ".".join(filter(None, [*base, node.module]))
            imported += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return next(filter(None, (_find_clash(name, folder, seen) for name in imported if name)), None)


def _describe(error: Exception) -> str:
    """Name an exception, and the line of the plugin that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename.startswith("<") or frame.filename == __file__
    return f"{type(error).__name__}: {error}" + (
        "" if ours else f" ({frame.filename}:{frame.lineno})"
    )
