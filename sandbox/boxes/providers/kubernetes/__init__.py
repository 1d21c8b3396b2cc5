"""Boxes as Kubernetes pods."""

from sandbox.boxes.providers.kubernetes.provider import KubernetesProvider

PROVIDER = KubernetesProvider
