"""The browser, through checkpoints."""

from tests.gateway.forks.helpers import fork, save
from tests.rigs.chromium import ref_of

STORE = """
document.cookie = 'kept=1'; localStorage.odd = '\\ud800';
sessionStorage.setItem('key', 'per "tab"');
await new Promise((done) => { indexedDB.open('notes').onsuccess = () => done(); })
"""
LOOK = """[document.cookie, localStorage.odd === '\\ud800', sessionStorage.getItem('key'),
    (await indexedDB.databases()).map((each) => each.name), innerWidth]"""


def value(client, expression):
    return client.call("browser:evaluate", expression=expression)["value"]


def test_a_fork_has_the_tabs_cookies_and_storage(gateway, client, site):
    client.call("session:open", resource="browser", options={"viewport": {"width": 700}})
    client.sh("echo '<title>Served</title>' > index.html; echo '<title>File</title>' > file.html")
    command = "sleep .5; python3 -m http.server 8000"
    job = client.call("bash:start", command=command, restart=True)["job"]
    client.call("bash:read", job=job, pattern="Serving")
    client.call("browser:navigate", url="localhost:8000")
    client.call("browser:new_tab")
    client.call("browser:close_tab")
    file_tab = client.call("browser:new_tab", url="./file.html")["tab"]
    value(client, "localStorage.mine = 'file'")
    page = client.call("browser:new_tab", url=site.add("<title>Site</title><button>Go</button>"))
    value(client, STORE)
    client.call("browser:switch_tab", tab=file_tab)
    tabs = client.call("browser:tabs")

    with fork(gateway, client) as child:
        child.sh("true")
        with fork(gateway, child) as grandchild:
            assert child.call("session:info")["resources"] == ["bash"]
            assert grandchild.call("browser:tabs") == tabs
            assert value(grandchild, "localStorage.mine") == "file"
            grandchild.call("browser:switch_tab", tab=page["tab"])
            assert value(grandchild, LOOK) == ["kept=1", True, 'per "tab"', ["notes"], 700]
            assert "Stale" in grandchild.error("browser:click", ref=ref_of(page, "Go")).message
            value(grandchild, "sessionStorage.clear(); document.cookie = 'kept=2'")
            grandchild.call("browser:reload")
            assert value(grandchild, "sessionStorage.length") == 0
    client.call("browser:switch_tab", tab=page["tab"])
    assert value(client, "document.cookie") == "kept=1"


def test_an_open_dialog_stays_open_and_a_page_that_has_gone_fails_only_its_tab(client, site):
    url = site.add("<button onclick='confirm(1)'>Ask</button>")
    client.call("browser:navigate", url=url)
    value(client, "localStorage.kept = 1")
    assert client.call("browser:click", selector="button")["dialog"]
    result = client.call("session:checkpoint")
    assert "session storage of tab 1" in result["not_saved"][0]
    client.call("browser:dialog", accept=True)
    client.call("session:network", mode="none")
    closed = save(client)
    client.call("session:restore", checkpoint=result["checkpoint"])
    assert value(client, "localStorage.kept") == "1"
    client.call("session:restore", checkpoint=closed)
    assert [tab["url"] for tab in client.call("browser:tabs")["tabs"]] == [url]
