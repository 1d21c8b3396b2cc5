"""The store in this process: closing idle collections, and the wording of LanceDB's errors."""

import math
import shutil
from datetime import timedelta

import anyio
import lancedb
import pyarrow as pa
import pytest
from lancedb.index import BTree

from sandbox.owner import MAIN_OWNER
from sandbox.server.backends.resources.rag.engine.ingest.parser import Parser
from sandbox.server.backends.resources.rag.engine.storage import lance_errors, layout, store
from sandbox.server.backends.resources.rag.settings import RagSettings
from sandbox.server.backends.resources.rag.types import Document

pytestmark = pytest.mark.anyio
KINDS = lance_errors.is_missing, lance_errors.is_lost_race, lance_errors.is_io_failure


async def test_only_idle_stored_collections_are_closed_and_they_open_again(tmp_path, monkeypatch):
    async def create(name):
        return await opened.find(at(name), create=layout.schema(None))

    def at(name):
        return store.Location(MAIN_OWNER, name, "id" if name == "session" else None)

    async with anyio.create_task_group() as tasks:
        opened = await store.Store.connect(RagSettings(path=str(tmp_path)), 0, tasks)
        names = "idle", "recent", "indexing", "due", "session"
        before = {name: await create(name) for name in names}
        idle = before["idle"]
        source, _ = Parser(100, {}, lambda: None).inline([Document("1", "walrus")])
        await idle.put(list(source.documents()), None, None)
        await idle.maintenance.flush(fully=True)
        for name, collection in before.items():
            collection.last_used -= 0 if name == "recent" else 601
            monkeypatch.setattr(collection.maintenance, "_due", 1e12 if name == "due" else math.inf)
        async with before["indexing"].claim({"a.txt": "digest"}, "id"):
            await create("another")
            after = {name: await opened.find(at(name)) for name in names}
        assert [name for name in names if after[name] is not before[name]] == ["idle"]
        assert idle.maintenance.scope.cancel_called
        assert (await (await after["idle"].snapshot()).document("1", 0, 10)).text == "walrus"
        tasks.cancel_scope.cancel()


async def kinds_of(operation):
    with pytest.raises((OSError, RuntimeError, ValueError)) as raised:
        await operation
    return [kind for kind in KINDS if kind(raised.value)]


async def test_lancedb_s_errors_are_told_apart(tmp_path):
    db = await lancedb.connect_async(tmp_path, read_consistency_interval=timedelta(0))
    rows = pa.table({"n": [1]})
    assert await kinds_of(db.open_table("t")) == [lance_errors.is_missing]
    table = await db.create_table("t", rows)
    assert await kinds_of(db.create_table("t", rows)) == [lance_errors.is_lost_race]

    stale = await (await lancedb.connect_async(tmp_path)).open_table("t")
    await table.create_index("n", config=BTree())
    assert await kinds_of(stale.create_index("n", config=BTree())) == [lance_errors.is_lost_race]

    shutil.rmtree(tmp_path / "t.lance/data")
    (tmp_path / "t.lance/data").touch()
    assert await kinds_of(table.add(rows)) == [lance_errors.is_io_failure]
    await (await lancedb.connect_async(tmp_path)).drop_table("t")
    assert await kinds_of(table.schema()) == [lance_errors.is_missing]
