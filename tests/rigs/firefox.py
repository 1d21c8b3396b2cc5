"""A real Firefox, driven through WebDriver BiDi."""

import itertools
import json
from contextlib import contextmanager

from websockets.sync.client import connect

from tests.harness import TIMEOUT, wait_for
from tests.rigs import needs
from tests.rigs.daemon import daemon, free_port

#: With no names to look up and no proxy, it reaches nothing but loopback.
_PREFERENCES = 'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'
ENTER, ESCAPE, SHIFT = "\ue007", "\ue00c", "\ue008"


class Firefox:
    """Its one tab. `errors` has the page's uncaught exceptions."""

    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count(1)
        self.errors = []
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._tab = self._send("browsingContext.getTree")["contexts"][0]["context"]
        viewport = {"width": 1280, "height": 800}
        self._send("browsingContext.setViewport", context=self._tab, viewport=viewport)

    def go(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, expression):
        target = {"context": self._tab}
        script = f"JSON.stringify(({expression}) ?? null)"
        answer = self._send("script.evaluate", expression=script, target=target, awaitPromise=True)
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def find(self, selector, text=""):
        """Wait for a visible, enabled element that holds the text, and return its box."""
        script = f"""[...document.querySelectorAll({json.dumps(selector)})].find(element =>
            element.checkVisibility() && !element.disabled &&
            element.textContent.replaceAll("\\xa0", " ").includes({json.dumps(text)})
        )?.getBoundingClientRect()"""
        return wait_for(lambda: self.evaluate(script))

    def click(self, selector, text=""):
        """Click near the element's top left corner."""
        box = self.find(selector, text)
        move = {"type": "pointerMove", "x": int(box["x"]) + 8, "y": int(box["y"]) + 8}
        presses = [{"type": way, "button": 0} for way in ("pointerDown", "pointerUp")]
        self._perform("pointer", [move, *presses])

    def press(self, *keys):
        """Press keys together."""
        downs = [{"type": "keyDown", "value": key} for key in keys]
        self._perform("key", [*downs, *(down | {"type": "keyUp"} for down in reversed(downs))])

    def type(self, text):
        for key in text:
            self.press(key)

    def frames(self):
        """The addresses that the tab's frames have loaded."""
        [tab] = self._send("browsingContext.getTree", root=self._tab)["contexts"]
        return [frame["url"] for frame in tab["children"]]

    def _perform(self, kind, actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self._send("input.performActions", context=self._tab, actions=[source])

    def _send(self, method, **params):
        id = next(self._ids)
        self._socket.send(json.dumps({"id": id, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(TIMEOUT))).get("id") != id:
            if message["params"].get("type") == "javascript":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextmanager
def firefox(directory):
    program, port = needs.program("firefox-esr", "firefox-esr"), free_port()
    (directory / "user.js").write_text(_PREFERENCES)
    options = ["--headless", "--profile", directory, f"--remote-debugging-port={port}"]
    command = ["env", f"HOME={directory}", program, *options]
    with (
        daemon(command, directory / "firefox.log", ready="WebDriver BiDi listening"),
        connect(f"ws://127.0.0.1:{port}/session", proxy=None, max_size=None) as socket,
    ):
        yield Firefox(socket)
