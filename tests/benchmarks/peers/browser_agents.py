"""Scripted stand-ins for a model, one for each browser tool, that count what it would read.

Each acts only on refs that its tool has returned, and looks again only when it lacks one. If the
page isn't ready it keeps looking, and is charged for just the last look. Nor is it charged for an
action that fails because a ref has gone or its element is covered: it looks again and retries.
"""

import json
import re
import time

from gateway.client.results import render

LOOK_TIMEOUT = 45


class Agent:
    def __init__(self):
        #: All that the tool has returned.
        self.transcript = []
        self._page_start = 0

    @property
    def characters(self):
        return sum(map(len, self.transcript))

    def open(self, url):
        self._page_start = len(self.transcript)
        self._open(url)

    def click(self, role, name, *, navigates=False):
        self._act([(role, name)], lambda refs: self._click(*refs))
        if navigates:
            self._page_start = len(self.transcript) - 1

    def fill(self, values):
        """Set fields, given by role and name, to text, to a list of options or to True."""
        self._act(values, lambda refs: self._fill(dict(zip(refs, values.values(), strict=True))))

    def write_code(self, name, code):
        self.fill({("textbox", name): code})

    def write_in_monaco(self, code):
        """Monaco indents what the peers type, so they use its API, as soon as that is there."""
        script = f"void monaco.editor.getModels()[0].setValue({json.dumps(code)})"
        self._act([], lambda _: self._evaluate(script))

    def expect(self, text):
        if not any(text in result for result in self.transcript[self._page_start :]):
            self._wait_for(text)

    def _act(self, controls, action):
        deadline = time.monotonic() + LOOK_TIMEOUT
        refs, charged = self._refs(controls), len(self.transcript)
        while True:
            try:
                return action(refs)
            except AssertionError:
                if time.monotonic() > deadline:
                    raise
            del self.transcript[charged:]
            self._page_start = charged
            refs = self._refs(controls)

    def _refs(self, controls):
        deadline = time.monotonic() + LOOK_TIMEOUT
        looked = False
        while missing := [control for control in controls if not self._ref(*control)]:
            assert time.monotonic() < deadline, f"no {missing} in:\n{self.transcript[-1]}"
            if looked:
                self.transcript.pop()
                time.sleep(0.02)
            self._look_for([control for control in controls if not self._ref(*control)])
            looked = True
        return [self._ref(*control) for control in controls]

    def _ref(self, role, name):
        """The newest ref of a control whose name begins so."""
        start = f' "{re.escape(name)}' if name else ""
        for result in reversed(self.transcript[self._page_start :]):
            if found := re.search(rf"(?i)\b{role}{start}[^\n|]*?\bref=(\w+)", result):
                return found[1]
        return None


class TowlineAgent(Agent):
    """By default it leaves every result as it comes. A `frugal` one asks only for matches."""

    def __init__(self, session, *, frugal=False):
        super().__init__()
        self._session = session
        self._options = {"snapshot": False} if frugal else {}

    def _call(self, tool, **params):
        self.transcript.append(render(self._session.call(f"browser_{tool}", **params)).text)

    def _open(self, url):
        self._call("navigate", url=url, **self._options)

    def _look_for(self, controls):
        self._call("snapshot", find=[_start_of_line(*control) for control in controls])

    def _click(self, ref):
        self._call("click", ref=ref, **self._options)

    def _fill(self, values):
        fields = [{"ref": ref, "value": value} for ref, value in values.items()]
        self._call("fill", fields=fields, **self._options)

    def write_in_monaco(self, code):
        self.write_code("Editor content", code)

    def press(self, key):
        self._call("press", key=key, **self._options)

    def _wait_for(self, text):
        self._call("wait", text=text, timeout=LOOK_TIMEOUT, **self._options)


class PlaywrightAgent(Agent):
    """For a server that adds no snapshots or code to its results."""

    def __init__(self, session):
        super().__init__()
        self._session = session

    def _call(self, tool, **arguments):
        content = self._session.call(f"browser_{tool}", **arguments)["content"]
        self.transcript.append("".join(part["text"] for part in content))

    def _open(self, url):
        self._call("navigate", url=url)

    def _look_for(self, controls):
        """It leaves out a name that a control's children spell. Then the name alone is sought."""
        for texts in (_start_of_line(*each) for each in controls), (n or r for r, n in controls):
            self._call("find", regex="|".join(re.sub(r"[.(){}/]", r"\\\g<0>", t) for t in texts))
            if all(self._ref(*control) for control in controls):
                return
            last = self.transcript.pop()
        self.transcript.append(last)

    def _ref(self, role, name):
        if ref := super()._ref(role, name):
            return ref
        for result in reversed(self.transcript[self._page_start :]):
            for found in re.finditer(
                rf"(?m)^( *)- {role} [^\n]*?ref=(\w+).*((?:\n\1 .*)*)", result
            ):
                if all(word in found[3] for word in name.split()):
                    return found[2]
        return None

    def _click(self, ref):
        self._call("click", target=ref)

    def _fill(self, values):
        kinds = {str: "textbox", list: "combobox", bool: "checkbox"}
        fields = [
            {
                "name": ref,
                "target": ref,
                "type": kinds[type(value)],
                "value": "true" if value is True else "".join(value),
            }
            for ref, value in values.items()
        ]
        self._call("fill_form", fields=fields)

    def _evaluate(self, script):
        self._call("evaluate", function=f"() => {script}")

    def press(self, key):
        self._call("press_key", key=key)

    def _wait_for(self, text):
        self._call("wait_for", text=text, time=30)


class AgentBrowserAgent(Agent):
    """`run` runs its command line and returns the output. No shell filters that."""

    def __init__(self, run):
        super().__init__()
        self._run = run

    def _call(self, *arguments):
        self.transcript.append(self._run(*arguments))

    def _open(self, url):
        self._call("open", url)

    def click(self, role, name, *, navigates=False):
        """Its click doesn't wait for the page, and one on a page that is still loading may miss."""
        super().click(role, name, navigates=navigates)
        if navigates:
            self._run("wait", "--load", "load")

    def _look_for(self, controls):
        self._call("snapshot", "--interactive", "--compact")

    def _click(self, ref):
        self._call("click", f"@{ref}")

    def _fill(self, values):
        for ref, value in values.items():
            if value is True:
                self._call("check", f"@{ref}")
            elif isinstance(value, list):
                self._call("select", f"@{ref}", *value)
            else:
                self._call("fill", f"@{ref}", value)

    def write_code(self, name, code):
        """Its `fill` takes only form fields."""
        self._act([("textbox", name)], lambda refs: self._call("focus", f"@{refs[0]}"))
        self.press("Control+a")
        self._call("keyboard", "inserttext", code)

    def _evaluate(self, script):
        self._call("eval", script)

    def press(self, key):
        self._call("press", key)

    def _wait_for(self, text):
        self._call("wait", "--text", text)


def _start_of_line(role, name):
    return f'{role} "{name}' if name else role
