"""The supervisor's entry point: serve the gateway until its stream ends, then clean up."""

import os

from sandbox.in_box import children, serve

from . import scratch, setup  # noqa: F401 (the gateway's first call, so it comes in the bundle)


def main() -> None:
    try:
        serve()
    finally:
        # As process 1, leaving is enough: the kernel ends all the others.
        if os.getpid() != 1:
            children.kill_all()
        scratch.remove_scratch()
    os._exit(0)
