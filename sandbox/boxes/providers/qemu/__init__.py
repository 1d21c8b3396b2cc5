"""Boxes as virtual machines."""

from sandbox.boxes.providers.qemu.provider import QemuProvider

PROVIDER = QemuProvider
