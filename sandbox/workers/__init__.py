"""Confined worker processes, for code that reads untrusted input."""

from sandbox.workers.pool import describe_workers, run_in_worker
from sandbox.workers.worker import WorkerCrashed

__all__ = ["WorkerCrashed", "describe_workers", "run_in_worker"]
