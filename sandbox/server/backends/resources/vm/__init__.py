"""The `vm` resource: a desktop to look at, point at and type on."""

from sandbox.server.backends.resources.vm.backend import VmBackend

__all__ = ["VmBackend"]
