"""An environment for Harbor: `harbor run --env towline.adapters.harbor:TowlineEnvironment`."""

import asyncio
from pathlib import Path
from typing import Any

from harbor.environments import definition, tar_transfer
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.models.task.config import NetworkMode, NetworkPolicy

from ..errors import ConnectionLost
from ..programs import DEFAULT_MAX_OUTPUT
from ..session import Options, Session, connect
from . import box, dockerfile


class TowlineEnvironment(BaseEnvironment):
    """One trial's session, from the task's `docker_image` or its Dockerfile."""

    _session: Session | None = None
    #: The operator's network policy, which is all that `public` can give.
    _widest_network: dict[str, Any]

    @staticmethod
    def type() -> str:
        return "towline"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(memory_limit=True, fractional_cpus=True)

    @property
    def session(self) -> Session:
        if not self._session:
            raise ConnectionLost("The environment has not been started.")
        return self._session

    def _validate_definition(self) -> None:
        if (self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise box.Unsupported(
                f"A trial gets one box, so it can't have the containers of a "
                f"{definition.COMPOSE_FILE_NAME}."
            )
        if targets := [mount["target"] for mount in self._host_mounts]:
            raise box.Unsupported(f"A box can't have the client's mounts: {', '.join(targets)}.")
        image = self.task_env_config.docker_image
        definition.require_agent_environment_definition(self.environment_dir, docker_image=image)

    async def start(self, force_build: bool) -> None:
        folder, image = self.environment_dir, self.task_env_config.docker_image
        options: Options = {"cwd": self.task_env_config.workdir, "env": self._startup_env()}
        if memory := self._effective_memory_mb:
            options["limits"] = {"memory_mb": memory}
        if definition.should_use_prebuilt_docker_image(
            folder, docker_image=image, force_build=force_build
        ):
            options["image"] = image
        else:
            try:
                options["checkpoint"] = await dockerfile.build(
                    folder / definition.DOCKERFILE_NAME, force=force_build
                )
            except dockerfile.BuildFailed as error:
                raise SandboxBuildFailedError(str(error)) from None
        options["label"] = self.session_id
        self._session = await connect(**options)
        self._widest_network = await self.session.call("session:network")
        await self._apply_network_policy(self.network_policy)
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._session:
            await self._session.close()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        policies: dict[NetworkMode, dict[str, Any]] = {
            NetworkMode.PUBLIC: self._widest_network,
            NetworkMode.ALLOWLIST: {"mode": "allowlist", "allow": network_policy.allowed_hosts},
            NetworkMode.NO_NETWORK: {"mode": "none"},
        }
        await self.session.call("session:network", **policies[network_policy.network_mode])

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        done = await box.run(
            self.session,
            ["bash", "-c", command],
            cwd=cwd,
            env=self._merge_env(env),
            timeout=timeout_sec or None,
            user=None if user is None else str(user),
        )
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # as on Docker
        stdout, stderr = box.text(done.stdout), box.text(done.stderr)
        if done.truncated:
            stderr += f"\nOutput past {DEFAULT_MAX_OUTPUT:,} bytes was dropped."
        if callback := self._output_callback():
            await callback(stdout, "stdout")
            await callback(stderr, "stderr")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source = Path(source_path)
        data, mode = await asyncio.to_thread(lambda: (source.read_bytes(), source.stat().st_mode))
        await box.write_file(self.session, target_path, data, user="root", mode=mode)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        pack = tar_transfer.pack_dir_to_bytes
        archive = await asyncio.to_thread(pack, source_dir, include_root=False)
        await box.unpack(self.session, archive.getvalue(), target_dir, keep_owners=False)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data = await box.read_file(self.session, source_path, user="root")
        await asyncio.to_thread(Path(target_path).write_bytes, data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        archive = await box.pack(self.session, source_dir)
        await asyncio.to_thread(tar_transfer.extract_dir_from_bytes, archive, target_dir)
