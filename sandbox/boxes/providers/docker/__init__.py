"""Boxes as Docker containers."""

from sandbox.boxes.providers.docker.provider import DockerProvider

PROVIDER = DockerProvider
