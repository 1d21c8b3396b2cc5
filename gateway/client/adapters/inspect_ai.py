"""Inspect AI's `towline` sandbox. Inspect finds it through the client's entry point."""

from __future__ import annotations

import asyncio
import errno
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    parse_compose_yaml,
    sandboxenv,
)
from pydantic import ByteSize, TypeAdapter

from ..errors import ConnectionLost, ToolError
from ..session import Options, Session, connect
from . import box, dockerfile
from .box import Unsupported
from .dockerfile.syntax import last_command, read, substitute

_COMPOSE_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
#: What a service may set to no effect. A box has a share of the CPUs, and no number of them.
_IGNORED = {
    *("init", "tty", "stdin_open", "restart", "stop_grace_period", "pull_policy", "platform"),
    *("cpus", "mem_reservation", "expose", "x_default"),
}
#: A command that only keeps a container running, which a box doesn't need.
_IDLE = re.compile(r"((/\S*/)?(ba)?sh -c )?(tail -f /dev/null|sleep inf(inity)?|(/\S*/)?(ba)?sh)")

#: The run's builds, by Dockerfile and context, so that not every sample reads the context again.
_builds: dict[tuple[Path, Path], asyncio.Task[str]] = {}


@sandboxenv(name="towline")
class TowlineSandbox(SandboxEnvironment):
    """One sample's session. Its config is an image's name, a Dockerfile or a compose file."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    @classmethod
    def config_files(cls) -> list[str]:
        return [*_COMPOSE_FILES, "Dockerfile"]

    @classmethod
    async def sample_init(
        cls, task_name: str, config: object, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        name, options = await _choose_box(config, metadata)
        options["label"] = task_name
        return {name: cls(await connect(**options))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: object,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).session.close()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: object, cleanup: bool) -> None:
        for key in [key for key, build in _builds.items() if build.done()]:
            del _builds[key]

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limits = SandboxEnvironmentLimits
        with _as_inspect_errors():
            done = await box.run(
                self.session,
                cmd,
                stdin=input,
                cwd=cwd,
                env=env,
                user=user,
                timeout=timeout or None,
                max_output=limits.MAX_EXEC_OUTPUT_SIZE,
            )
        stdout, stderr = box.text(done.stdout), box.text(done.stderr)
        if done.timed_out:
            message = f"The command was stopped after {timeout} s."
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        if done.truncated:
            raise OutputLimitExceededError(limits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if (
            done.exit_code == box.CANNOT_START
            and cmd
            and stderr == f"{cmd[0]}: Permission denied\n"
        ):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(done.exit_code == 0, done.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        with _as_inspect_errors():
            await box.write_file(self.session, file, data, user=user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        limits = SandboxEnvironmentLimits
        try:
            with _as_inspect_errors():
                limit = limits.MAX_READ_FILE_SIZE
                data = await box.read_file(self.session, file, user=user, limit=limit)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if user:
            raise SandboxUserUnsupportedError("`towline shell` acts as the session's own user.")
        return SandboxConnection(
            type="towline", command=f"towline shell --session {self.session.id}"
        )


@contextmanager
def _as_inspect_errors() -> Iterator[None]:
    try:
        yield
    except box.UserRefused as error:
        raise SandboxUserUnsupportedError(str(error)) from None
    except (ConnectionLost, ToolError) as error:
        raise SandboxUnavailableError(str(error)) from error


async def _choose_box(config: object, metadata: Mapping[str, str]) -> tuple[str, Options]:
    """The sandbox's name and options. As in Docker, only a compose file gives it a network."""
    if isinstance(config, ComposeConfig):
        return await _from_compose(config, Path.cwd(), metadata)
    if not isinstance(config, str | None):
        raise Unsupported(f"The towline sandbox takes no {type(config).__name__} as its config.")
    if config and config.endswith((".yaml", ".yml")):
        compose = await asyncio.to_thread(parse_compose_yaml, config)
        return await _from_compose(compose, Path(config).parent, metadata)
    options: Options = {"network": {"mode": "none"}}
    if config and is_dockerfile(config):
        return "default", options | {"checkpoint": await _build(Path(config), Path(config).parent)}
    return "default", options | {"image": config}


async def _from_compose(
    compose: ComposeConfig, folder: Path, metadata: Mapping[str, str]
) -> tuple[str, Options]:
    if len(compose.services) != 1:
        names = ", ".join(compose.services)
        raise Unsupported(f"A sample gets one box, so it can't have several containers: {names}.")
    [(name, service)] = compose.services.items()
    saved = await asyncio.to_thread(dotenv_values, folder / ".env", encoding="utf-8-sig")
    variables = {key: value for key, value in saved.items() if value is not None} | {**os.environ}
    variables |= {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
        for key, value in metadata.items()
    }
    fields = _interpolate(service.model_dump(exclude_none=True), variables)
    build, image = fields.pop("build", None), fields.pop("image", None)
    runs_own_command = "command" not in fields and "entrypoint" not in fields
    options = _service_options(fields, variables)
    if _is_internal(_interpolate(compose.networks or {}, variables)):
        options["network"] = {"mode": "none"}
    if refused := [key for key in fields if key not in _IGNORED and not key.startswith("x-")]:
        raise Unsupported(f"A box can't honour these settings of {name}: {', '.join(refused)}.")
    if build is None:
        return name, options | {"image": image}
    build = {"context": build} if isinstance(build, str) else build
    context = folder / build.get("context", ".")
    file = context / build.get("dockerfile", "Dockerfile")
    if runs_own_command:
        command = await asyncio.to_thread(lambda: last_command(read(file)))
        if command and not _is_idle(command.array or command.text):
            raise Unsupported(f"{command}: a box starts no command. Use the sample's setup.")
    force = bool(build.get("no_cache") or build.get("pull"))
    return name, options | {"checkpoint": await _build(file, context, force=force)}


def _is_internal(networks: Mapping[str, Any]) -> bool:
    """Whether a service that names no network has no route out."""
    internal = (networks.get("default") or {}).get("internal", False)
    return TypeAdapter(bool).validate_python(internal)


def _is_idle(command: str | list[str]) -> bool:
    words = shlex.split(command) if isinstance(command, str) else command
    return not words or bool(_IDLE.fullmatch(" ".join(words)))


def _service_options(fields: dict[str, Any], variables: Mapping[str, str]) -> Options:
    """Take what a box can honour out of a service's fields."""
    options: Options = {"cwd": fields.pop("working_dir", None), "user": fields.pop("user", None)}
    for key in "command", "entrypoint":
        if _is_idle(fields.get(key, [])):
            fields.pop(key, None)
    network = fields.get("network_mode", "bridge")
    if network in ("none", "bridge"):
        fields.pop("network_mode", None)
        options["network"] = {"mode": "none"} if network == "none" else None
    env = fields.pop("environment", {})
    if isinstance(env, list):
        env = {key: value if sign else None for key, sign, value in (e.partition("=") for e in env)}
    env = {key: variables.get(key) if value is None else value for key, value in env.items()}
    options["env"] = {key: value for key, value in env.items() if value is not None}
    resources = fields.pop("deploy", {}).get("resources", {})
    if resources.get("reservations", {}).get("devices"):
        raise Unsupported("A box has no devices, such as GPUs.")
    options["limits"] = limits = {}
    if memory := fields.pop("mem_limit", None) or resources.get("limits", {}).get("memory"):
        binary = re.sub(r"(?i)([kmg])b?$", r"\1ib", memory)  # Docker's units are powers of 1024
        limits["memory_mb"] = math.ceil(TypeAdapter(ByteSize).validate_python(binary).to("MiB"))
    if (processes := int(fields.pop("pids_limit", 0))) > 0:
        limits["processes"] = processes
    return options


def _interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolate(item, variables) for item in value]
    if isinstance(value, str):
        return "$".join(substitute(part, variables) for part in value.split("$$"))
    return value


async def _build(file: Path, context: Path, *, force: bool = False) -> str:
    build = _builds.get((file, context))
    # A failure may pass, as when the gateway was full, so a later sample or a retry builds again.
    if not build or build.cancelled() or (build.done() and build.exception()):
        build = asyncio.create_task(dockerfile.build(file, context, force=force))
        _builds[file, context] = build
    return await asyncio.shield(build)
