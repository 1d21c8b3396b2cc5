"""Two owners use every stateful tool with marked data, and neither ever sees the other's mark.

To add a feature, subclass `Feature`. Both owners use the same names, paths and ids, so that
anything that they share collides.
"""

import json
import secrets
from contextlib import ExitStack, suppress

import pytest
from websockets.exceptions import InvalidStatus

from gateway.rpc.methods import METHODS
from sandbox.server.core.loader import BUILT_IN_APIS, BUILT_IN_RESOURCES
from tests.gateway.ports.visiting import visit
from tests.harness import RpcFailure, wait_for
from tests.rigs import needs
from tests.rigs.chromium import SITE_ADDRESS, executable, serve_site
from tests.sandbox.mcp.servers import notes

#: Groups of methods that keep nothing from one call to the next.
STATELESS = {"call", "rpc", "tools", "translate"}


class Feature:
    """One kind of state, as one session uses it."""

    #: The methods that it covers, by the part of their names before the colon.
    groups = ()
    #: Whether the owner's later sessions find what this one stored.
    lasts = False

    def __init__(self, client, site):
        self.client, self.call, self.site = client, client.call, site

    def store(self, mark):
        raise NotImplementedError

    def look(self):
        """Return all that can be found. It is also called in sessions that stored nothing."""
        raise NotImplementedError

    def open_page(self):
        url = self.site.add("<textarea></textarea>", path="/page")
        self.call("browser:navigate", url=url)

    def js(self, code):
        return self.call("browser:evaluate", expression=code)["value"]


class Shell(Feature):
    groups = ("bash",)

    def store(self, mark):
        self.client.sh(f"export MARK={mark}; echo {mark} | tee ~/mark /tmp/mark /dev/shm/mark")

    def look(self):
        return self.client.bash("env; cat ~/mark /tmp/mark /dev/shm/mark")


class McpServers(Feature):
    groups = ("on_host", "in_box")

    def store(self, mark):
        for server in self.groups:
            self.call(f"{server}:add", note=mark)

    def look(self):
        return [self.call(f"{server}:notes_list") for server in self.groups]


class Jobs(Feature):
    groups = ("bash",)

    def store(self, mark):
        job = self.call("bash:start", command=f"echo {mark}; exec -a {mark} sleep 600")["job"]
        self.call("bash:read", job=job, pattern=mark)

    def look(self):
        return self.call("bash:jobs"), self.client.bash("cat /proc/[0-9]*/cmdline")


class Previews(Feature):
    groups = ("port",)

    def store(self, mark):
        self.client.sh(f"mkdir served; echo {mark} > served/index.html")
        job = self.call("bash:start", command="python3 -m http.server -d served 3000")["job"]
        self.call("bash:read", job=job, pattern="Serving")
        self.call("port:expose", port=3000)

    def look(self):
        pages = []
        for preview in self.call("port:list")["ports"]:
            with visit(preview["url"]) as response:
                pages.append(response.read().decode())
        return self.client.sh("cat", stdin=str(pages))  # so that they are among the frames


class Files(Feature):
    groups = ("file",)

    def store(self, mark):
        self.call("file:write", path="notes.txt", content=mark)

    def look(self):
        return self.call("file:search", pattern="mark")


class Code(Feature):
    groups = ("code",)

    def store(self, mark):
        self.call("code:run", code=f"kept = {mark!r}")

    def look(self):
        return self.call("code:run", code="globals().get('kept')")


class Cookies(Feature):
    groups = ("browser",)

    def store(self, mark):
        self.open_page()
        self.js(f"document.cookie = 'kept={mark}; max-age=600'")

    def look(self):
        self.open_page()
        return self.js("document.cookie"), self.call("browser:export_state")


class WebStorage(Feature):
    groups = ("browser",)

    def store(self, mark):
        self.open_page()
        self.js(f"localStorage.kept = sessionStorage.kept = '{mark}'; indexedDB.open('{mark}'); 0")

    def look(self):
        self.open_page()
        return self.js("[localStorage.kept, sessionStorage.kept, await indexedDB.databases()]")


class BrowserCache(Feature):
    groups = ("browser",)

    def store(self, mark):
        self.open_page()
        self.site.add(mark, path="/cached", headers={"Cache-Control": "max-age=600"})
        self.js("(await fetch('/cached')).text()")
        self.site.add("Nothing.", path="/cached")

    def look(self):
        self.open_page()
        return self.js("(await fetch('/cached')).text()")


class BrowserClipboard(Feature):
    groups = ("browser",)

    def store(self, mark):
        self.open_page()
        self.call("browser:type", selector="textarea", text=mark)
        self.call("browser:press", selector="textarea", key="Control+a")
        self.call("browser:press", key="Control+c")

    def look(self):
        self.open_page()
        self.call("browser:press", selector="textarea", key="Control+v")
        return self.js("document.querySelector('textarea').value")


class Downloads(Feature):
    groups = ("browser",)

    def store(self, mark):
        headers = {"Content-Disposition": f"attachment; filename={mark}.txt"}
        self.call("browser:navigate", url=self.site.add(mark, headers=headers))

    def look(self):
        return self.call("browser:downloads"), self.client.bash("cat /workspace/downloads/*")


class BrowserHistory(Feature):
    groups = ("browser",)

    def store(self, mark):
        self.open_page()
        self.js(f"await fetch('/page?{mark}'); 0")

    def look(self):
        return [self.call(f"browser:{name}") for name in ("network", "console", "tabs")]


class DesktopClipboard(Feature):
    groups = ("vm",)

    def store(self, mark):
        self.call("vm:clipboard", text=mark)

    def look(self):
        return self.call("vm:clipboard")


class DesktopWindows(Feature):
    groups = ("vm",)

    def store(self, mark):
        self.call("vm:launch", command=f"xterm -T {mark} -e sleep 600", timeout=60)

    def look(self):
        list_windows = "xwininfo -root -tree > /tmp/listing; mv /tmp/listing /tmp/windows"
        self.call("vm:launch", command=list_windows, timeout=0.1)
        return self.client.sh("until cat /tmp/windows; do sleep 0.05; done; rm /tmp/windows")


class Collections(Feature):
    groups = ("rag",)
    lasts = True

    def store(self, mark):
        for collection in ("default", "notes", mark):
            self.call("rag:index", documents=[{"id": "1", "text": mark}], collection=collection)

    def look(self):
        found = [self.call("rag:collections")]
        # The error for a misspelt name suggests the closest, and every mark is close to this one.
        for collection in ("default", "notes", "owner-s-mark-"):
            with suppress(RpcFailure):
                found.append(self.call("rag:search", query="", where={}, collection=collection))
        return found


class SessionCollection(Feature):
    groups = ("rag",)

    def store(self, mark):
        self.call("rag:index", documents=[{"id": "1", "text": mark}], collection="session")

    def look(self):
        return self.call("rag:search", query="", where={}, collection="session")


class VisitedPages(Feature):
    groups = ("visit",)

    def store(self, mark):
        self.call("visit", url=self.serve(f"{mark} " * 2000))
        self.serve("Nothing.")

    def look(self):
        return self.call("visit", url=self.serve("Nothing."), offset=1)

    def serve(self, text):
        return self.site.add(text, path="/long", headers={"Content-Type": "text/plain"})


class SearchResults(Feature):
    groups = ("search",)

    def store(self, mark):
        self.serve(mark)
        self.call("search", query="walrus", count=1)

    def look(self):
        self.serve("Nothing.")
        return self.call("search", query="walrus", count=1, page=2)

    def serve(self, title):
        """Answer as SearXNG does."""
        results = [{"url": f"https://example.com/{n}", "title": title} for n in range(2)]
        self.site.add(json.dumps({"results": results}), path="/search")


class Checkpoints(Feature):
    """Workspaces need sockets of their own, which a test below opens."""

    groups = ("checkpoint", "workspace")
    lasts = True

    def store(self, mark):
        self.call("session:checkpoint", name=mark)

    def look(self):
        return self.call("checkpoint:list"), self.call("workspace:list")


class WatchedCalls(Feature):
    """Watching begins here, so it covers every call that any session makes afterwards."""

    groups = ("session", "ticket")

    def store(self, mark):
        self.watch = self.client.start("session:watch")
        self.client.next_event(self.watch)
        self.client.sh(f"echo {mark}")
        self.client.next_event(self.watch)

    def look(self):
        return self.call("session:list"), self.call("session:info")


class CallHistory(Feature):
    groups = ("session",)

    def store(self, mark):
        self.client.sh(f": {mark}")

    def look(self):
        # Only commands that store: a later session's other calls have found lasting marks.
        calls = self.call("session:history", limit=1000)["calls"]
        return [call for call in calls if call["params"].get("command", "").startswith(": ")]


class Recordings(Feature):
    groups = ("recording",)
    lasts = True

    def store(self, mark):
        self.client.sh(f": {mark}")
        wait_for(lambda: mark in json.dumps(self.look()))

    def look(self):
        listed = self.call("recording:list")["recordings"]
        return [self.call("recording:read", session=each["session"]) for each in listed]


@pytest.fixture(scope="module")
def site():
    with serve_site() as site:
        handler = site.RequestHandlerClass

        class AlsoPost(handler):
            def do_POST(self):  # noqa: N802
                self.rfile.read(int(self.headers["Content-Length"]))
                self.do_GET()

        site.RequestHandlerClass = AlsoPost
        yield site


@pytest.fixture(scope="module")
def config(site):
    executable()
    for program, package in [
        ("Xtigervnc", "tigervnc-standalone-server"),
        ("openbox", "openbox"),
        ("xterm", "xterm"),
        ("xwininfo", "x11-utils"),
    ]:
        needs.program(program, package)
    return {
        "server": {"tokens": {name: {"token": f"secret-of-{name}"} for name in ("a", "A", "shop")}},
        "box": {"network": {"mode": "allowlist", "allow": [SITE_ADDRESS]}},
        "resources": {name: {} for name in BUILT_IN_RESOURCES}
        | {"rag": {"config": {"embedder": None}}}
        | {"on_host": notes(), "in_box": notes(scope="box")},
        "history": {"record": True},
        "apis": {name: {} for name in BUILT_IN_APIS}
        | {
            "websearch": {"provider": "searxng", "url": site.origin},
            "translate": {"provider": "libretranslate", "url": site.origin},
        },
    }


class Party:
    """An owner, its mark, and every frame that any of its sessions has received."""

    def __init__(self, gateway, site, token, owner=None):
        self.mark = f"owner-s-mark-{secrets.token_hex(4)}"
        self.frames = []
        self._gateway, self._site, self._owner = gateway, site, owner
        self._token = f"secret-of-{token}"

    def credential(self):
        if self._owner is None:
            return self._token
        with self._gateway.connect(token=self._token) as minter:
            return minter.call("ticket:create", owner=self._owner)["ticket"]

    def open_session(self, stack, label):
        client = stack.enter_context(self._gateway.connect(f"label={label}", self.credential()))
        receive = client.socket.recv

        def record(*args):
            self.frames.append(receive(*args))
            return self.frames[-1]

        client.socket.recv = record
        return [feature(client, self._site) for feature in Feature.__subclasses__()]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "owners",
    [[("a",), ("A",)], [("shop", "ann"), ("shop", "Ann")]],
    ids=["two tokens", "two owners under one token"],
)
def test_neither_owner_sees_the_other_s_mark(gateway, site, owners):
    first, second = (Party(gateway, site, *owner) for owner in owners)
    others = {first: second, second: first}

    def look(party, feature):
        """Return whether it found the party's own mark."""
        found = json.dumps(feature.look())
        leaks = [frame for frame in party.frames if others[party].mark in frame]
        assert not leaks, f"{type(feature).__name__} leaks"
        return party.mark in found

    with ExitStack() as stack:
        sessions = {party: party.open_session(stack, party.mark) for party in others}
        for ours, theirs in zip(sessions[first], sessions[second], strict=True):
            ours.store(first.mark)
            theirs.store(second.mark)
            # Each must find its own mark, or finding no other would prove nothing.
            assert look(first, ours) and look(second, theirs), type(ours).__name__

        for party, other in others.items():
            session = sessions[other][0].call("session:info")["id"]
            with pytest.raises(InvalidStatus, match="404"):
                gateway.connect(f"session={session}", party.credential())
            sessions[party][0].client.error("ticket:create", watch=session)

    # Both have left. The first comes back, after the second was the last to store anything.
    with ExitStack() as stack:
        for feature in first.open_session(stack, "later"):
            assert look(first, feature) == feature.lasts, type(feature).__name__


@pytest.mark.parametrize("owners", [[("a",), ("A",)], [("shop", "ann"), ("shop",)]], ids=str)
def test_another_owner_s_checkpoints_and_workspaces_look_absent(gateway, site, owners):
    first, second = (Party(gateway, site, *owner) for owner in owners)

    def answers(name):
        """All that the second owner is told about something of that name."""
        with pytest.raises(InvalidStatus) as refused:
            gateway.connect(f"checkpoint={name}", second.credential())
        told = [refused.value.response.body.decode()]
        with gateway.connect(token=second.credential()) as client:
            for method in ("session:restore", "checkpoint:delete", "ticket:fork"):
                told.append(client.error(method, checkpoint=name).message)
            told.append(client.error("workspace:delete", name=name).message)
        return [words.replace(name, "NAME") for words in told]

    with gateway.connect(f"workspace={first.mark}", first.credential()) as holder:
        holder.sh("touch first")
        ids = [holder.call("session:checkpoint", name=n)["checkpoint"] for n in (None, first.mark)]
        for name in (*ids, first.mark):
            assert answers(name) == answers("never-made")
        query = f"workspace={first.mark}&if_held=take_over"
        with gateway.connect(query, second.credential()) as other:
            assert other.sh("ls; touch second") == ""
            other.call("session:checkpoint", name=first.mark)
            listed = json.dumps([other.call("checkpoint:list"), other.call("workspace:list")])
            assert not any(id in listed for id in [*ids, holder.call("session:info")["id"]])
        holder.call("session:restore", checkpoint=first.mark)
        assert holder.sh("ls") == "first\n"


def test_every_group_of_methods_is_covered_or_known_to_be_stateless(client):
    names = [tool["name"] for tool in client.call("tools:list")["tools"]] + list(METHODS)
    groups = {name.replace(".", ":").partition(":")[0] for name in names}
    covered = {group for feature in Feature.__subclasses__() for group in feature.groups}
    assert groups == covered | STATELESS
    assert not STATELESS & BUILT_IN_RESOURCES.keys()
