"""Handing boxes to sessions."""

import anyio
import pytest

from sandbox.boxes.errors import BoxLost
from sandbox.boxes.manager import BoxManager
from sandbox.config import load_config
from sandbox.owner import MAIN_OWNER


def test_a_box_that_comes_after_its_session_has_ended_is_destroyed(tmp_path):
    """A preview, or a plugin's own task, may be starting the box when the session ends."""
    (path := tmp_path / "config.json").write_text(
        '{"box": {"provider": "none"}, "storage": {"path": "storage"}}'
    )

    async def start(box):
        with pytest.raises(BoxLost, match="its session has ended"):
            await box.start()

    async def main():
        manager = BoxManager(load_config(path))
        box = manager.new_box(MAIN_OWNER)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(start, box)
            await anyio.wait_all_tasks_blocked()  # it waits for a provider
            await box.destroy()
            async with manager.running():
                await manager.readiness.wait()
                with pytest.raises(BoxLost):
                    await box.start()
                with pytest.raises(BoxLost, match="it was destroyed"):
                    await box.running.wait_until_ready()

    anyio.run(main)
