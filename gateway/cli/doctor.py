"""`towline doctor`: warm everything up as `serve` would, and report on each part."""

import logging
from argparse import ArgumentParser, Namespace

import anyio

from gateway.cli.config_option import add_config_option, chosen_config
from gateway.cli.output import discard_stdout
from gateway.telemetry.redaction import keep_secret, redact
from gateway.transport.tls import tls_context
from sandbox.config import ConfigFile
from sandbox.owner import MAIN_OWNER
from sandbox.server.core.runtime import Runtime
from sandbox.workers import describe_workers
from schemas.errors import ToolError

#: Prints, for each folder, the first file near its top that only its owner can write.
_FIND_FOREIGN = (
    'for top; do find "$top" -maxdepth 2 ! -type l -perm -u+w ! -writable -print -quit; done'
)
_FOREIGN_ADVICE = (
    "belongs to another user than boxes run as. Change its owner or the provider's `user`, or if "
    "it is root's, set the mount's `map_root`."
)
_COOKIE_ADVICE = (
    "can set cookies that other sessions' previews receive, unless that domain is on the Public "
    "Suffix List. Only browsers can keep them apart."
)


def add_arguments(parser: ArgumentParser) -> None:
    add_config_option(parser)


def run(arguments: Namespace) -> int:
    """The exit code is 1 if boxes or a backend can't work. An API tool without its key is fine."""
    logging.disable()  # the report says it all
    file = chosen_config(arguments)
    keep_secret(file.secrets)
    try:
        code = 0 if anyio.run(_examine, file, backend_options={"use_uvloop": True}) else 1
    except* BrokenPipeError:
        code = discard_stdout()
    return code


async def _examine(file: ConfigFile) -> bool:
    runtime = Runtime(file)
    tls_context(file)
    _report("ok", "config", str(file.path))
    if preview_url := file.config.server.preview_url:
        _report("warn", "previews", f"scripts at {preview_url} {_COOKIE_ADVICE}")
    async with runtime.running():
        healthy = await _examine_boxes(runtime, file)
        healthy = await _examine_workers() and healthy
        for name, host in runtime.registry.hosts.items():
            await host.readiness.settled.wait()
            problem = host.readiness.problem
            if host.backend.needs_box and runtime.boxes.readiness.problem:
                problem = problem or "needs a box"
            _report("FAIL" if problem else "ok", name, problem or host.backend.description)
            healthy = healthy and not problem
    for entry in runtime.registry.entries:
        if entry.host is None:
            summary = entry.tool.description.partition("\n")[0]
            _report("off" if entry.problem else "ok", entry.tool.name, entry.problem or summary)
    return healthy


async def _examine_boxes(runtime: Runtime, file: ConfigFile) -> bool:
    writable = [
        mount.target or str(file.resolve(mount.source))
        for mount in file.config.box.mounts
        if mount.writable and not mount.name
    ]
    box = runtime.boxes.new_box(MAIN_OWNER)
    try:
        bash = await box.run(["bash", "-c", 'echo "bash ${BASH_VERSION%%(*}, $(python3 -V)"'])
        foreign = await box.run(["bash", "-c", _FIND_FOREIGN, "bash", *writable])
    except ToolError as error:
        _report("FAIL", "box", str(error))
        return False
    finally:
        await box.destroy()
    provider = runtime.boxes.provider
    _report("ok", "box", f"{provider.name}, with {bash.stdout.decode(errors='replace').strip()}")
    for fact in provider.describe():
        _report("", "", fact)
    for path in foreign.stdout.decode(errors="replace").splitlines():
        _report("warn", "mount", f"{path} is in a writable mount, but {_FOREIGN_ADVICE}")
    return True


async def _examine_workers() -> bool:
    try:
        confined, facts = await describe_workers()
    except ToolError as error:
        _report("FAIL", "workers", str(error))
        return False
    _report("ok" if confined else "warn", "workers", facts[0])
    for fact in facts[1:]:
        _report("", "", fact)
    return True


def _report(verdict: str, part: str, detail: str) -> None:
    print(f"{verdict:5} {part:10} {redact(detail)}", flush=True)
