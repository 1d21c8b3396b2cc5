"""Real web apps, used from nothing but what the tools return."""

import re
from collections import Counter

import pytest
from playwright.sync_api import sync_playwright

from tests.benchmarks.peers.browser_agents import TowlineAgent
from tests.benchmarks.peers.browser_tasks import CODE, serve_tasks
from tests.rigs.chromium import executable, ref_of

pytestmark = pytest.mark.slow

APPS = ["Django admin", "JupyterLab", "MUI form", "Monaco", "Swagger UI", "Sphinx"]
ROLES = "button|checkbox|(?:combo|search|text)box|link|menuitem|radio|slider|spinbutton|switch|tab"
#: A role, and its name if that is given.
CONTROL = rf"""\b({ROLES})\b(?: "((?:[^"\\\n]|\\.)*)")?(?: \[[^]\n]*\])*? \[ref="""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    with serve_tasks(tmp_path_factory.mktemp("apps")) as serving:
        yield serving


@pytest.mark.parametrize("app", APPS)
def test_a_task_is_done_in_few_characters(client, tasks, app, tmp_path):
    agent = TowlineAgent(client)
    try:
        tasks[app](agent)
    finally:
        (tmp_path / "transcript.txt").write_text("\n\n".join(agent.transcript))
    assert agent.characters <= 15_000


@pytest.mark.parametrize("page", ["monaco.html", "codemirror.html"])
def test_a_code_editor_gets_exactly_the_text(client, js, tasks, page):
    client.call("browser:navigate", url=tasks["Monaco"].args[0].replace("monaco.html", page))
    editor = ref_of(client.call("browser:wait", text="pass", snapshot=True), "textbox")
    changes = client.call("browser:type", ref=editor, text=CODE)["changes"]
    assert js("editor.getValue()") == CODE and "|         raise ValueError" in changes
    assert CODE in client.call("browser:read")["content"]
    client.call("browser:type", text=CODE)
    assert js("editor.getValue()") == CODE * 2
    client.call("browser:type", selector="#host", text="")
    assert js("editor.getValue()") == ""


def test_a_scripted_list_is_chosen_from_like_any_other(client, tasks):
    plan = ref_of(client.call("browser:navigate", url=tasks["MUI form"].args[0]), "combobox")
    assert '"Company"' in client.call("browser:select", ref=plan, values="Company")["changes"]


@pytest.mark.parametrize("app", APPS)
def test_a_snapshot_has_every_control_that_playwrights_has(client, tasks, app):
    """Both see the app's first page, or for Django and Sphinx the long one where the task ends."""
    agent = TowlineAgent(client)
    url = tasks[app].args[0]
    if app in ("Django admin", "Sphinx"):
        tasks[app](agent)
        url = client.call("browser:snapshot")["url"]
    ready = {"JupyterLab": "Markdown File", "Monaco": "pass", "Swagger UI": "Fetch one pet"}
    client.call("browser:navigate", url=url)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable())
        page = browser.new_page(storage_state=client.call("browser:export_state")["state"])
        page.goto(url)
        if app in ready:
            page.get_by_text(ready[app]).first.wait_for(timeout=60_000)
            client.call("browser:wait", text=ready[app], timeout=60)
        theirs = controls(page.aria_snapshot(mode="ai"))
    parts = [client.call("browser:snapshot")]
    while parts[-1]["truncated"]:
        parts.append(client.call("browser:snapshot", offset=parts[-1]["next_offset"]))
    ours = controls("".join(part["snapshot"] for part in parts))

    # It leaves out a name that a control's children spell, so those are matched by role alone.
    assert theirs and not Counter({key: n for key, n in theirs.items() if key[1]}) - ours
    assert not roles(theirs) - roles(ours)


def controls(snapshot):
    """The usable ones, by role and by the letters of the name: spaces and icons' glyphs differ."""
    found = re.finditer(CONTROL, snapshot.replace("''", "'"))
    return Counter((m[1], re.sub(r"\W", "", m[2] or "")) for m in found if "[disabled]" not in m[0])


def roles(counted):
    return Counter(role for role, _ in counted.elements())
