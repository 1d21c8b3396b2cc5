import itertools

import anyio
import pytest

from sandbox.concurrency.background import open_background


@pytest.mark.anyio
async def test_a_task_that_fails_is_logged_and_restarted_ever_later(caplog):
    starts = []

    async def sweep(failures):
        starts.append(anyio.current_time())
        if len(starts) <= failures:
            raise ValueError("a bug")

    async with open_background() as background:
        await background.keep_running(sweep, 3).wait()
    waits = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert all(wait > least for wait, least in zip(waits, (0.09, 0.19, 0.39), strict=True))
    assert caplog.text.count("ValueError: a bug") == 3 and "sweep failed" in caplog.text
