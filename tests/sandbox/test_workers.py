import time

import anyio
import psutil

from sandbox.workers import run_in_worker
from tests.harness import alive, wait_for


def test_cancelling_at_any_moment_leaves_no_worker():
    others = set(psutil.Process().children())

    async def cancel_early_and_late():
        for delay in 0.001, 0.005, 0.02, 0.5:
            with anyio.move_on_after(delay):
                await run_in_worker(time.sleep, 600)
        await anyio.to_thread.run_sync(
            wait_for, lambda: not alive(set(psutil.Process().children()) - others), 10
        )

    anyio.run(cancel_early_and_late, backend_options={"use_uvloop": True})
