"""The QEMU provider: it boots a disk image on a throwaway overlay, and reaches it over SSH."""

import logging
import os
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import anyio
import msgspec
from anyio.abc import SocketStream
from msgspec.structs import replace

from sandbox.boxes.bundle import SUPERVISOR_ARGV
from sandbox.boxes.limits import Limits
from sandbox.boxes.linux.local_process import find_program, run_locally
from sandbox.boxes.options import BoxOptions
from sandbox.boxes.providers.base import Place, Provider
from sandbox.boxes.providers.qemu import seed
from sandbox.boxes.providers.qemu.console import Console
from sandbox.boxes.supervisor.scratch import make_scratch, new_scratch_path, sweep_scratch
from sandbox.concurrency.background import Background
from sandbox.config import ConfigFile
from sandbox.context import report_progress
from sandbox.net import ssh
from schemas.config import Count, LimitsConfig, Seconds, Section
from schemas.errors import InvalidParams, OverLimit, Unavailable

if TYPE_CHECKING:
    from asyncssh import SSHClientConnection

logger = logging.getLogger(__name__)

# Runs QEMU until stdin ends, as it does even if the gateway is killed. Then deletes its files.
_RUN_UNTIL_EOF = """
exec 3<&0 2>/dev/null  # with the gateway gone, a message would end this shell by SIGPIPE
"$@" 2>&1 </dev/null 3<&- & machine=$!
{ read -r _ <&3; kill -KILL $machine; } >/dev/null 2>&1 & watcher=$!
wait $machine
kill $watcher
rm -rf -- "$0"
"""
# In a new process namespace, `pkill python` can't kill process 1 and can't see the watchdog.
_AS_PROCESS_ONE = ("unshare", "--pid", "--mount-proc", "--kill-child", *SUPERVISOR_ARGV)
# From such a namespace, systemctl can reach systemd only through D-Bus.
_ENV = {"SYSTEMCTL_FORCE_BUS": "1"}


class QemuSettings(Section, frozen=True):
    #: A bootable x86-64 disk with cloud-init, sshd, bash and python3. It is never written to.
    image: str
    cpus: Count = 2
    #: How many machines run at once.
    capacity: Count = 8
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    boot_timeout: Seconds = 300
    #: Where overlays are kept. /tmp is often in memory.
    directory: str = "/var/tmp"
    #: More arguments for QEMU.
    arguments: tuple[str, ...] = ()


class _Disk(msgspec.Struct, rename="kebab"):
    format: str
    virtual_size: int


class _KvmFailed(Unavailable):
    """/dev/kvm opens, but can't run the machine."""


class QemuProvider(Provider):
    Settings = QemuSettings
    supported_options = frozenset({"limits"})

    settings: QemuSettings

    def __init__(self, name: str, file: ConfigFile) -> None:
        super().__init__(name, file)
        self._image = file.resolve(self.settings.image)
        self._directory = file.resolve(self.settings.directory)
        for key, path in ("image", self._image), ("directory", self._directory):
            if not path.exists():
                raise file.error(("box", "providers", name, key), f"{path} does not exist")
        if self.config.mounts and self.config.provider == name:
            raise file.error(("box", "mounts"), "qemu has no mounts; put the files in the image")
        self._accelerator = self.settings.accelerator
        if self._accelerator == "auto":
            self._accelerator = "kvm" if os.access("/dev/kvm", os.R_OK | os.W_OK) else "tcg"
        self._machines = 0

    async def prepare(self, background: Background) -> None:
        self._background = background
        self._qemu = find_program("qemu-system-x86_64", "qemu-system-x86")
        self._disk = msgspec.json.decode(
            await _qemu_img("info", "--output=json", str(self._image)), type=_Disk
        )
        await anyio.to_thread.run_sync(sweep_scratch, str(self._directory))
        await ssh.load_library()

    def describe(self) -> list[str]:
        how = "with KVM" if self._accelerator == "kvm" else "in software emulation, which is slow"
        return [f"machines boot {self._image} {how}"]

    @asynccontextmanager
    async def open(self, options: BoxOptions) -> AsyncIterator[Place]:
        if options.limits and (options.limits.processes or options.limits.cpu_weight):
            raise InvalidParams("A virtual machine's `limits` are `memory_mb` and `disk_mb` only.")
        limits = options.limits_within(self.config.limits)
        if self._machines >= self.settings.capacity:
            raise OverLimit(
                f"{self._machines} virtual machines are running, which is the limit "
                "(box.providers.qemu.capacity). Try again when a session has ended."
            )
        self._machines += 1
        try:
            async with AsyncExitStack() as stack:
                try:
                    watchdog = await stack.enter_async_context(self._boot(limits))
                except _KvmFailed:
                    if self.settings.accelerator != "auto":
                        raise
                    logger.warning("KVM fails on this host, so machines are emulated, slowly")
                    self._accelerator = "tcg"
                    watchdog = await stack.enter_async_context(self._boot(limits))
                await watchdog.run(_AS_PROCESS_ONE)
                yield Place(
                    stream=watchdog,
                    home="/root",
                    env=_ENV,
                    own_mounts=["/tmp"],
                    limits=Limits(disk_mb=limits.disk_mb),
                    startup_error=watchdog.startup_error,
                )
        finally:
            self._machines -= 1

    @asynccontextmanager
    async def _boot(self, limits: LimitsConfig) -> AsyncIterator[ssh.Watchdog]:
        async with self._power_on(limits) as (target, console), AsyncExitStack() as stack:
            connection = await self._log_in(target, console, stack)
            async with ssh.open_watchdog(connection, target, self._background) as watchdog:
                yield watchdog

    @asynccontextmanager
    async def _power_on(self, limits: LimitsConfig) -> AsyncIterator[tuple[ssh.SshTarget, Console]]:
        directory = Path(new_scratch_path(str(self._directory)))
        lock = make_scratch(str(directory))
        try:
            size = self._disk.virtual_size + limits.disk_mb * 1024 * 1024
            backing = ("-b", str(self._image), "-F", self._disk.format)
            await _qemu_img("create", "-f", "qcow2", *backing, f"{directory}/overlay", str(size))
            with socket.create_server(("127.0.0.1", 0)) as placeholder:
                port = placeholder.getsockname()[1]
                target = await anyio.to_thread.run_sync(seed.write_seed, directory, port)
            qemu = self._command(directory, port, limits.memory_mb)
            command = ["sh", "-c", _RUN_UNTIL_EOF, str(directory), *qemu]
            async with (
                run_locally(command, exit_timeout=30) as process,
                await SocketStream.from_socket(process.stream) as serial_port,
            ):
                console = Console()
                self._background.start(console.follow, serial_port)
                yield target, console
        finally:
            with anyio.CancelScope(shield=True):  # in case QEMU never ran
                await anyio.to_thread.run_sync(shutil.rmtree, directory, True)
            os.close(lock)

    def _command(self, directory: Path, port: int, memory_mb: int) -> list[str]:
        files = str(directory).replace(",", ",,")
        # `restrict` leaves the machine no way out. The forwarded port is our way in.
        network = f"user,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:22"
        return [
            *(self._qemu, "-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
            *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"),
            *("-machine", "q35", "-accel", self._accelerator, "-cpu", "max"),
            *("-smp", str(self.settings.cpus), "-m", str(memory_mb)),
            *("-drive", f"if=virtio,format=qcow2,cache=unsafe,file={files}/overlay"),
            *("-drive", f"if=virtio,driver=vvfat,read-only=on,label={seed.LABEL},dir={files}/seed"),
            *("-nic", f"{network},model=virtio-net-pci", "-device", "virtio-rng-pci"),
            *self.settings.arguments,
        ]

    async def _log_in(
        self, target: ssh.SshTarget, console: Console, stack: AsyncExitStack
    ) -> "SSHClientConnection":
        """Try to log in until the machine is ready, passing on what it prints meanwhile."""
        began = anyio.current_time()
        reported = refusal = ""
        while (waited := anyio.current_time() - began) < self.settings.boot_timeout:
            if console.closed:
                raise Unavailable(f"The virtual machine stopped:\n{console.last_lines(10)}")
            if console.shows_kvm_failure():
                raise _KvmFailed(
                    "This host's KVM failed to run the virtual machine. Set "
                    'box.providers.qemu.accelerator to "tcg", for software emulation.'
                )
            if (line := console.last_lines(1)[:200] or "powered on") != reported:
                await report_progress(f"Booting: {(reported := line)}")
            # QEMU accepts connections that the machine never sees, so don't wait long on one. But
            # a machine that is slow to boot is also slow to answer.
            attempt = replace(target, connect_timeout=1 + waited / 10)
            try:
                return await stack.enter_async_context(ssh.connect(attempt))
            except Unavailable as error:
                refusal = str(error)
            await anyio.sleep(0.2)
        raise Unavailable(
            f"The virtual machine was not ready within {self.settings.boot_timeout:g} s "
            "(box.providers.qemu.boot_timeout). Its image must boot by BIOS and run cloud-init and "
            f"sshd. {refusal} Its console ends:\n{console.last_lines(10)}"
        )


async def _qemu_img(*arguments: str) -> bytes:
    done = await anyio.run_process(
        [find_program("qemu-img", "qemu-utils"), *arguments], check=False
    )
    if done.returncode:
        raise Unavailable(done.stderr.decode(errors="replace").strip())
    return done.stdout
