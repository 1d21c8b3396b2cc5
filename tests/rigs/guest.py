"""A Debian virtual machine with systemd, cgroup v2 and quotas, which development hosts may lack.

It sees this checkout and this Python's packages, read-only, and `/opt/towline/bin/towline` runs
them. It can reach nothing outside itself.
"""

import shlex
import subprocess
import sysconfig
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.harness import ROOT
from tests.rigs import needs
from tests.rigs.daemon import daemon, free_port
from tests.rigs.rootfs import cached, run

PACKAGES = (
    "linux-image-amd64 initramfs-tools systemd-sysv dbus dbus-user-session libpam-systemd udev "
    "openssh-server python3 bubblewrap libseccomp2 procps xfsprogs e2fsprogs docker.io apparmor"
)
UNUSED_MODULES = ("sound", "drivers/gpu", "drivers/media", "drivers/net/*/", "drivers/scsi")
FILES = {
    "etc/initramfs-tools/conf.d/small": "MODULES=list",
    "etc/initramfs-tools/conf.d/quick": "COMPRESS=gzip\nCOMPRESSLEVEL=1",
    "usr/share/initramfs-tools/modules.d/root": "virtio_pci\nvirtio_blk\next4\ncrc32c_generic",
    "etc/systemd/network/all.network": "[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24",
    "etc/ssh/sshd_config.d/open.conf": "PermitRootLogin yes\nAuthorizedKeysFile /mnt/keys/key.pub"
    "\nStrictModes no",
    "etc/fstab": "\n".join(
        f"{tag} /mnt/{tag} 9p ro,trans=virtio,cache=loose,msize=512000,x-mount.mkdir 0 0"
        for tag in ("keys", "source", "packages")
    ),
    "usr/lib/python3/dist-packages/host.pth": "/mnt/source\n/mnt/packages",
    "opt/towline/bin/towline": '#!/bin/sh\nexec python3 -m gateway "$@"',
}
COMMANDS = (
    "chmod +x /opt/towline/bin/towline",
    "systemctl enable systemd-networkd",
    "systemctl disable docker.service docker.socket containerd.service",
)
#: The gateway's port in the machine.
PORT = 8765


def _image():
    """A folder with the kernel, the initrd and the root filesystem."""

    def build(folder):
        needs.root("build a disk image")
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as work:
            Path(work).chmod(0o755)
            root = Path(work, "root")
            writes = (
                f'mkdir -p "$1"/{Path(path).parent} && echo {shlex.quote(text)} > "$1"/{path}'
                for path, text in FILES.items()
            )
            run(
                needs.program("mmdebstrap", "mmdebstrap"),
                *("--variant=essential", f"--include={PACKAGES}"),
                *(f"--dpkgopt=path-exclude=/lib/modules/*/kernel/{d}*" for d in UNUSED_MODULES),
                *(f"--dpkgopt=path-exclude=/usr/share/{d}/*" for d in ("doc", "locale")),
                *(f"--setup-hook={write}" for write in writes),
                *(f'--customize-hook=chroot "$1" {command}' for command in COMMANDS),
                *("bookworm", root),
            )
            for name in "vmlinuz", "initrd.img":
                (folder / name).write_bytes(next(root.glob(f"boot/{name}-*")).read_bytes())
            run(needs.program("mkfs.ext4", "e2fsprogs"), "-q", "-d", root, folder / "root", "8G")

    return cached("guest", (PACKAGES, UNUSED_MODULES, FILES, COMMANDS), build)


@dataclass
class Guest:
    ssh: list[str]
    #: The port on the host's loopback that leads to PORT.
    port: int

    def sh(self, script):
        """Return the output of a script that must succeed. It runs as root."""
        return run(*self.ssh, f"set -e; {script}")

    def write(self, path, text):
        self.sh(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} > {path}")

    def copy(self, source, path):
        with open(source, "rb") as file:
            subprocess.run([*self.ssh, f"cat > {path}"], stdin=file, check=True)


@contextmanager
def guest(directory):
    """Boot a machine, in software emulation. Its disk's changes are thrown away."""
    qemu = needs.program("qemu-system-x86_64", "qemu-system-x86")
    if sysconfig.get_config_var("SOABI") != "cpython-311-x86_64-linux-gnu":
        needs.lacking("the guest runs this Python's packages, so it must be 3.11 on x86-64")
    image = _image()
    keys = directory / "keys"
    keys.mkdir()
    run(needs.program("ssh-keygen", "openssh-client"), "-qN", "", "-ted25519", "-f", keys / "key")
    shares = {"keys": keys, "source": ROOT, "packages": sysconfig.get_path("purelib")}
    ssh_port, port = free_port(), free_port()
    forwards = f"hostfwd=tcp:127.0.0.1:{ssh_port}-:22,hostfwd=tcp:127.0.0.1:{port}-:{PORT}"
    command = [
        *(qemu, "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "3072"),
        *("-nodefaults", "-display", "none", "-serial", "stdio", "-device", "virtio-rng"),
        *("-kernel", image / "vmlinuz", "-initrd", image / "initrd.img"),
        *("-append", "root=/dev/vda rw console=ttyS0 loglevel=3 mitigations=off"),
        *("-drive", f"file={image}/root,format=raw,if=virtio,snapshot=on"),
        *("-nic", f"user,model=virtio-net-pci,restrict=on,{forwards}"),
    ]
    for tag, path in shares.items():
        options = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={path},mount_tag={tag},{options}"]
    ssh = ["ssh", "-F", "none", "-i", str(keys / "key"), "-p", str(ssh_port)]
    ssh += ["-oBatchMode=yes", "-oStrictHostKeyChecking=accept-new", "-oLogLevel=error"]
    ssh += [f"-oUserKnownHostsFile={directory}/known_hosts", "root@127.0.0.1"]
    with daemon(command, directory / "console.log", ready="login:", timeout=600):
        yield Guest(ssh, port)
