"""The `session` collection, through checkpoints."""

import pytest

from tests.gateway.forks.helpers import fork


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "rag": {}}}


def ids(client):
    found = client.call("rag:search", query="harbour", collection="session", top_k=100)
    return {passage["id"] for passage in found["results"]}


def test_a_fork_has_its_own_copy(gateway, client):
    documents = [{"id": str(n), "text": f"Filler {n}. " * 40} for n in range(300)]
    client.sh("echo 'The harbour is calm.' > notes.md")
    client.call("rag:index", documents=documents, paths=["notes.md"], collection="session")
    with fork(gateway, client) as child:
        assert "notes.md" in ids(child)
        with fork(gateway, child) as grandchild:
            # Unchanged, it is stored once.
            stored = list(
                gateway.directory.glob("data/towline/checkpoints/*/items/*/attachments/*")
            )
            assert len(stored) == 2 and len({path.stat().st_ino for path in stored}) == 1
            grandchild.call("rag:delete", ids=["notes.md"], collection="session")
        child.sh("echo 'The harbour is rough.' > notes.md")
        assert not child.call("rag:index", paths=["notes.md"], collection="session")["skipped"]
        assert "rough" in child.call("rag:get", id="notes.md", collection="session")["text"]
    assert "calm" in client.call("rag:get", id="notes.md", collection="session")["text"]


def test_a_dropped_one_stays_empty(gateway, client):
    client.call("rag:index", documents=[{"id": "1", "text": "harbour"}], collection="session")
    client.call("rag:delete", drop=True, collection="session")
    with fork(gateway, client) as child:
        assert ids(child) == set()
