"""`InlineRunner` on its own."""

import asyncio
import math
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
from hypothesis import given
from hypothesis import strategies as st

from gateway.rpc.inline import InlineRunner


@dataclass
class Job:
    run: str = "quick"
    finish_waits: bool = False
    waited: bool = False
    task: object = None
    scope: object = None
    steps: list = field(default_factory=list)


@asynccontextmanager
async def running(jobs, begun):
    waiting = list(jobs)

    async def fetch():
        return waiting.pop(0) if waiting else await anyio.sleep_forever()

    async def run(job, scope):
        begun.append(id(job))
        job.task, job.scope = asyncio.current_task(), scope
        if job.run.startswith("cancels itself"):
            scope.cancel()
        if job.run.endswith("waits"):
            await anyio.sleep(0)
        if job.run == "times out":
            with anyio.move_on_after(0.001):
                await anyio.sleep_forever()
        if job.run == "hangs":
            await anyio.sleep(math.inf)
        job.steps.append("ran")

    async def finish(job):
        if job.finish_waits:
            await anyio.sleep(0)
        job.steps.append("finished")

    async with anyio.create_task_group() as tasks:
        InlineRunner(tasks, fetch, run, finish, lambda job: setattr(job, "waited", True)).start()
        await until(lambda: len(begun) == len(jobs))
        yield
        tasks.cancel_scope.cancel()


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.001)


def test_jobs_share_a_task_until_one_waits():
    jobs = [Job(), Job(), Job("hangs"), Job(), Job()]

    async def main():
        async with running(jobs, []):
            pass

    anyio.run(main)
    tasks = [job.task for job in jobs]
    assert tasks[0] is tasks[1] is tasks[2] is not tasks[3] is tasks[4]
    assert jobs[2].steps == []  # cancelled with the whole runner, and so not finished


KINDS = ["quick", "waits", "times out", "hangs", "cancels itself", "cancels itself and waits"]


@given(st.lists(st.tuples(st.sampled_from(KINDS), st.booleans()), max_size=8))
def test_jobs_begin_in_order_and_a_cancel_reaches_only_its_own(kinds):
    jobs, begun = [Job(*kind) for kind in kinds], []

    async def main():
        async with running(jobs, begun):
            for job in jobs:
                if job.run == "hangs":
                    job.scope.cancel()
            await until(lambda: all("finished" in job.steps for job in jobs))

    anyio.run(main)
    assert begun == [id(job) for job in jobs]
    for job in jobs:
        assert job.waited == (job.run != "quick" or job.finish_waits)
        cut_short = job.run in ("hangs", "cancels itself and waits")
        assert job.steps == (["finished"] if cut_short else ["ran", "finished"])
