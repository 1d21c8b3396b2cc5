"""Tools: functions made callable over the wire, described by a signature or by a JSON Schema."""

import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import suppress
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Optional, Unpack, get_type_hints

import anyio
import docstring_parser
import msgspec
from msgspec import UNSET

from sandbox.server.core.decorators import Traits
from sandbox.server.core.json_schema import Schema, find_mistake, schema_of, spell_type
from schemas.errors import ConfigError, InvalidParams
from schemas.rpc import Params

SUPPLIED = frozenset({"session_info", "session_owner", "worker_id", "emit", "box"})
MAX_THREADS_PER_TOOL = 64
_THREAD_TIMEOUT = 10

_NAME = re.compile(r"[A-Za-z][\w-]*([:.][A-Za-z][\w-]*)?", re.ASCII)
_LONGEST_NAME = 64  # what model APIs accept


class Tool:
    """One tool: its description, schemas and traits, and the way to call it.

    Args:
        config: The operator's settings, if the function is to have them. They fill `**config` and
            any parameter of the same name, which is then none of the caller's business.
        supplied: The names of parameters that the gateway fills in.
        ordered: Whether it takes turns with the session's other calls to its backend.
        input_schema: A valid JSON Schema, to use in place of the signature. The function's first
            parameter then gets all of the caller's arguments, as a dict.
        description: The default is the function's docstring.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        config: Mapping[str, Any] | None = None,
        supplied: Set[str] = SUPPLIED,
        ordered: bool = False,
        input_schema: Schema | None = None,
        description: str | None = None,
        **traits: Unpack[Traits],
    ) -> None:
        if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
            raise ConfigError(
                f"{name!r} is no tool name: start with a letter and use up to {_LONGEST_NAME} "
                "letters, digits, _ and -, with one : between resource and action"
            )
        self.name = name
        self.alias = name.replace(":", "_")
        self.ordered = ordered
        self.has_own_schema = input_schema is not None
        self.traits = _with_defaults(name, traits)
        self.is_live_view = self.traits["endless"] and self.traits["viewable"]
        self._function = function
        self._threads = anyio.CapacityLimiter(MAX_THREADS_PER_TOOL)
        #: The parameter that gets all arguments, for a tool made from a schema.
        self._arguments_name = ""
        self._start: Callable[..., Awaitable[Any]] = (
            function if inspect.iscoroutinefunction(function) else self._run_in_thread
        )

        parameters = inspect.signature(function).parameters
        self.supplied = tuple(parameters.keys() & supplied)
        self._settings = {
            key: value
            for key, value in (config or {}).items()
            if key not in self.supplied and (key in parameters or takes_config(function))
        }
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        self.description = description or _unwrap(docstring.description or "")
        declared = [
            parameter
            for parameter in parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
            and parameter.name not in (*self.supplied, *self._settings)
        ]
        if input_schema is None:
            self.input_schema = self._read_signature(declared, docstring)
        elif len(declared) == 1:
            self._arguments_name, self.input_schema = declared[0].name, input_schema
        else:
            raise ConfigError(f"The function of {name} must take its arguments as one dict")
        #: The schema of each parameter, in positional order.
        self.parameters: dict[str, Schema] = self.input_schema.get("properties", {})
        self.required: list[str] = self.input_schema.get("required", [])
        secret = self.traits["secret_input"]
        if not isinstance(secret, bool) and not self.parameters.keys() >= set(secret):
            raise ConfigError(f"The secret_input of {name} must be True or a tuple of its params")

    def _read_signature(
        self, declared: list[inspect.Parameter], docstring: docstring_parser.Docstring
    ) -> Schema:
        try:
            self._params = msgspec.defstruct(
                "Params",
                [_field(parameter, self._function) for parameter in declared],
                kw_only=True,
                forbid_unknown_fields=True,
            )
            schema = schema_of(self._params)
        except (TypeError, NameError) as error:
            raise ConfigError(
                f"The parameters of {self.name} can't be read from JSON: {error}"
            ) from None
        _annotate(schema, declared, docstring)
        return schema

    @cached_property
    def output_schema(self) -> Schema:
        try:
            return schema_of(
                _hint(inspect.signature(self._function).return_annotation, self._function)
            )
        except (TypeError, NameError):
            return {}

    def check(self, params: Params) -> dict[str, Any]:
        """Turn a caller's params into arguments, or raise InvalidParams."""
        if isinstance(params, list):
            if len(params) > len(self.parameters):
                raise self._invalid(f"Got {len(params)} values")
            params = dict(zip(self.parameters, params, strict=False))
        if self._arguments_name:
            return {self._arguments_name: params}  # `run` validates them, off the event loop
        try:
            checked = msgspec.convert(params, self._params)
        except (msgspec.ValidationError, RecursionError) as error:
            raise self._invalid(error) from None
        return {name: getattr(checked, name) for name in params}

    def run(self, arguments: dict[str, Any], context: Mapping[str, Any]) -> Awaitable[Any]:
        """Call the function with checked arguments, and what it asks for from `context`."""
        for name in self.supplied:
            arguments[name] = context[name]
        if self._arguments_name:
            return self._validate_and_run(arguments)
        return self._start(**arguments, **self._settings)

    async def _validate_and_run(self, arguments: dict[str, Any]) -> Any:
        if mistake := await find_mistake(self.input_schema, arguments[self._arguments_name]):
            raise self._invalid(mistake)
        return await self._start(**arguments, **self._settings)

    def _invalid(self, cause: object) -> InvalidParams:
        """The error for wrong params, which ends with `{command: string, timeout?: number}`."""
        usage = ", ".join(
            f"{name}{'' if name in self.required else '?'}: {spell_type(schema)}"
            for name, schema in self.parameters.items()
        )
        return InvalidParams(f"{cause}. {self.name} takes {{{usage}}}.")

    async def _run_in_thread(self, /, **arguments: Any) -> Any:
        if emit := arguments.get("emit"):
            arguments["emit"] = partial(anyio.from_thread.run, emit.__call__)
        running = threading.Lock()

        def work() -> Any:
            with running:
                return self._function(**arguments)

        try:
            result = await anyio.to_thread.run_sync(
                work, limiter=self._threads, abandon_on_cancel=True
            )
        finally:
            # A thread can't be stopped. One that holds its backend's turn gets time to finish.
            with anyio.move_on_after(_THREAD_TIMEOUT, shield=True):
                while self.ordered and running.locked():  # noqa: ASYNC110 (a thread can't tell us)
                    await anyio.sleep(0.01)
        # A plain decorator around an async function hands back its coroutine.
        return await result if inspect.isawaitable(result) else result


def _with_defaults(tool: str, traits: Traits) -> Traits:
    defaults = Traits(
        read_only=False,
        endless=False,
        waits=False,
        viewable=False,
        secret_input=False,
        for_models=not traits.get("endless"),
        audited=True,
    )
    for name in traits.keys() - defaults.keys():
        raise ConfigError(f"{tool} declares {name!r}. The traits are {', '.join(defaults)}")
    return defaults | traits


def takes_config(function: Callable[..., Any]) -> bool:
    """Whether a function has `**config`."""
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def _field(parameter: inspect.Parameter, function: Callable[..., Any]) -> tuple[Any, ...]:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
        raise TypeError(f"`{parameter}` can't be passed by name")
    hint = _hint(parameter.annotation, function)
    if parameter.default is parameter.empty:
        return parameter.name, hint
    # The function keeps its own defaults: only what the caller sent is passed on.
    return parameter.name, Optional[hint] if parameter.default is None else hint, UNSET  # noqa: UP045


def _hint(annotation: object, function: Callable[..., Any]) -> Any:
    """Resolve one annotation alone, as supplied parameters may use names never imported."""
    if annotation is inspect.Parameter.empty:
        return Any
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    return get_type_hints(holder, scope, include_extras=True)["hint"]


def _annotate(
    schema: Schema, declared: list[inspect.Parameter], docstring: docstring_parser.Docstring
) -> None:
    """Add each parameter's description and default to the schema."""
    descriptions = {entry.arg_name: entry.description for entry in docstring.params}
    for parameter in declared:
        entry = schema["properties"][parameter.name]
        entry.pop("default", None)
        if description := descriptions.get(parameter.name):
            entry["description"] = _unwrap(description)
        if parameter.default is not parameter.empty and parameter.default is not None:
            with suppress(TypeError):  # a default that JSON can't spell goes unmentioned
                entry["default"] = msgspec.json.decode(msgspec.json.encode(parameter.default))


def _unwrap(text: str) -> str:
    """Join the lines of each paragraph, leaving lists and indented blocks as they are."""
    return re.sub(r"(?<=\S)\n(?=[^\s*-])", " ", text.strip())
