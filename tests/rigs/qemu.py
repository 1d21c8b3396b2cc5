"""A bootable disk image, made by the script that operators use."""

from pathlib import Path

from tests.rigs import needs
from tests.rigs.rootfs import cached, run

SCRIPT = Path(__file__).parents[2] / "deploy/box/make-vm-image"


def disk_image():
    needs.program("qemu-system-x86_64", "qemu-system-x86")

    def build(path):
        needs.root("build a disk image")
        needs.program("qemu-img", "qemu-utils")
        needs.program("mmdebstrap", "mmdebstrap")
        needs.program("syslinux", "syslinux")
        needs.program("mformat", "mtools")
        needs.program("sfdisk", "fdisk")
        run(SCRIPT, path)

    return cached("disk.qcow2", SCRIPT.read_text(), build)
