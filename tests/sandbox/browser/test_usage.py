"""A session's browser counts as its use in `session:list`."""

from tests.harness import wait_for


def test_the_browser_counts_until_it_is_closed(client):
    def memory_mb():
        [own] = [s for s in client.call("session:list")["sessions"] if s["id"] == id]
        return own["usage"]["memory_mb"] if own["usage"] else 0

    id = client.call("session:open", resource="browser")["id"]
    wait_for(lambda: memory_mb() > 40)
    client.call("session:close", resource="browser")
    assert memory_mb() < 40
