"""Boxes on other machines."""

from sandbox.boxes.providers.ssh.provider import SshProvider

PROVIDER = SshProvider
