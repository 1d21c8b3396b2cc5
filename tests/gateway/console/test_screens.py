"""Watching and taking over a session's browser and desktop."""

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driving import (
    button,
    join,
    point_at,
    screen,
    sign_in,
    wait_for_colour,
)
from tests.harness import wait_for
from tests.rigs import needs

FORM = """<body style="margin: 0; height: 3000px; background: rgb(200, 30, 30)">
<input style="position: fixed; left: 900px; top: 500px; width: 60px; height: 20px">
<button style="position: fixed; left: 100px; top: 100px; width: 40px; height: 40px"
  onclick="if (confirm('Sure?')) document.body.style.background = 'rgb(30, 200, 30)'"></button>
<script>
  seen = [];
  for (const type of ["mousedown", "mouseup", "dblclick"])
    addEventListener(type, (event) => seen.push([type, Math.round(event.clientX / 10)]));
</script>"""


@pytest.fixture(scope="module")
def config():
    resources = {"bash": {}, "file": {}, "browser": {}, "vm": {}}
    return {"server": {"drain_timeout": 0}, "resources": resources}


def open_form(agent):
    agent.call("file:write", path="form.html", content=FORM)
    agent.call("browser:navigate", url="form.html")


def test_the_browser_is_watched_and_taken_over(page, gateway, agent):
    def value(expression):
        return agent.call("browser:evaluate", expression=expression)["value"]

    open_form(agent)
    join(page, gateway, agent)
    wait_for_colour(page, 400, 300, (200, 30, 30))
    expect(page.get_by_label("Address").last).to_have_value("file:///workspace/form.html")
    page.mouse.click(*point_at(page, 300, 300))  # only looking, so this goes nowhere

    button(page, "Take over").click()
    page.mouse.dblclick(*point_at(page, 400, 300))
    page.mouse.move(*point_at(page, 500, 300))
    page.mouse.down()
    page.mouse.move(*point_at(page, 600, 300))
    page.mouse.up()
    page.mouse.click(*point_at(page, 930, 510))
    page.keyboard.type("wrong")
    page.keyboard.press("Control+a")
    page.keyboard.type("Hi, Zoë 你好!!")
    page.keyboard.press("Backspace")
    page.mouse.wheel(0, 240)
    wait_for(lambda: value("scrollY") == 240)
    assert value("document.querySelector('input').value") == "Hi, Zoë 你好!"
    down, up = "mousedown", "mouseup"
    double_click = [[down, 40], [up, 40], [down, 40], [up, 40], ["dblclick", 40]]
    assert value("seen") == [*double_click, [down, 50], [up, 60], [down, 93], [up, 93]]

    value("void addEventListener('click', (event) => (window.shifted = event.shiftKey))")
    page.keyboard.down("Shift")
    page.mouse.click(*point_at(page, 400, 400))
    page.keyboard.up("Shift")
    wait_for(lambda: value("window.shifted"))

    page.on("dialog", lambda dialog: dialog.accept())
    page.mouse.click(*point_at(page, 120, 120))
    wait_for_colour(page, 400, 300, (30, 200, 30))
    page.keyboard.press("Shift+Escape")
    expect(button(page, "Take over")).to_be_visible()


def test_a_browser_starts_only_when_asked_and_has_an_address_bar(page, gateway, agent):
    agent.call("file:write", path="form.html", content=FORM)
    join(page, gateway, agent, "Browser")
    expect(button(page, "Start the browser")).to_be_visible()
    assert agent.call("session:info")["resources"] == ["file"]
    button(page, "Start the browser").click()
    page.locator(".address:visible").fill("form.html")
    page.keyboard.press("Enter")
    wait_for_colour(page, 400, 300, (200, 30, 30))

    agent.call("session:close", resource="browser")
    expect(screen(page)).to_have_count(0)
    assert agent.call("session:info")["resources"] == ["file"]


def test_a_view_ticket_shows_the_screen_once_there_is_one(page, gateway, agent):
    ticket = agent.call("ticket:create", watch=agent.call("session:info")["id"])["ticket"]
    sign_in(page, gateway, ticket)
    expect(page.get_by_text("No browser is open")).to_be_visible()
    agent.call("browser:snapshot")
    expect(screen(page)).to_be_visible()
    open_form(agent)
    wait_for_colour(page, 400, 300, (200, 30, 30))
    expect(page.get_by_role("button")).to_have_text(["Activity", "Browser", "Desktop", "Frames"])


def test_the_desktop_is_watched_and_taken_over(page, gateway, agent):
    needs.program("Xtigervnc", "tigervnc-standalone-server")
    needs.program("xterm", "xterm")
    # The terminal reports the mouse as text: ESC [ < button ; column ; row, and M down or m up.
    record = r"printf '\e[?1000h\e[?1006h'; stty raw -echo; cat > /workspace/input"
    agent.call("file:write", path="record", content=record)
    agent.call("session:open", resource="vm")
    join(page, gateway, agent)
    page.get_by_label("Program").last.fill("xterm -fullscreen -bg '#1e1ec8' -e bash record")
    page.keyboard.press("Enter")
    wait_for_colour(page, 400, 300, (30, 30, 200))
    agent.sh("until [ -e input ]; do sleep .02; done")

    button(page, "Take over").click()
    page.mouse.click(*point_at(page, 400, 300))
    page.mouse.click(*point_at(page, 400, 300), button="right")
    page.mouse.wheel(0, 100)
    wait_for(lambda: "<65;" in agent.sh("cat input"))
    page.keyboard.type("Hi there!")
    page.keyboard.press("Control+g")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    wait_for(lambda: agent.sh("cat input").endswith("\r"))

    agent.call("vm:click", x=400, y=300)
    wait_for(lambda: agent.sh("cat input").endswith("m"))
    ours, theirs = agent.sh("cat input").split("\r")
    cell = theirs.removeprefix("\x1b[<0;").partition("M")[0]
    mouse = [(0, "M"), (0, "m"), (2, "M"), (2, "m"), (65, "M")]
    reports = "".join(f"\x1b[<{number};{cell}{way}" for number, way in mouse)
    assert ours == f"{reports}Hi there!\x07\x1b[A"
