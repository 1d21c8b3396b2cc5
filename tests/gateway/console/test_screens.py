"""Watching and taking over a session's browser and desktop."""

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driving import (
    button,
    join,
    point_at,
    screen,
    sign_in,
    take_over,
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

    for name in "Back", "Forward", "Reload", "New tab":
        expect(button(page, name)).to_be_disabled()
    expect(page.get_by_label("Address").last).to_be_disabled()

    take_over(page)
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

    page.mouse.click(*point_at(page, 120, 120))
    button(page, "OK").click()
    wait_for_colour(page, 400, 300, (30, 200, 30))
    page.keyboard.press("Shift+Escape")
    expect(button(page, "Take over")).to_be_visible()


WIDGETS = """<title>Widgets</title><script>clicks = 0</script>
<style>body > * { display: block; box-sizing: border-box; width: 300px; height: 50px }</style>
<body style="margin: 0; background: rgb(30, 30, 200)">
<select id=size><option>Small<option>Large</select>
<input id=day type=date>
<input id=cv type=file>
<button id=ask onclick="answer = prompt('Your name?')">Ask</button>
<button onclick="alert('Saved')">Tell</button>
<a href="form.html" target=_blank>Open</a>
<button onclick="clicks++">Count</button>
<input id=user oninput="fetch('form.html')" onchange="document.body.append('Hello, ' + value)">
"""


@pytest.fixture
def widgets(page, gateway, agent):
    """The console on a page of widgets. Returns a function that clicks one, by its place."""
    agent.call("file:write", path="form.html", content=FORM)
    agent.call("file:write", path="widgets.html", content=WIDGETS)
    agent.call("browser:navigate", url="widgets.html")
    join(page, gateway, agent)
    wait_for_colour(page, 600, 300, (30, 30, 200))
    return lambda place, **how: page.mouse.click(*point_at(page, 20, 25 + 50 * place), **how)


def test_what_no_picture_shows_can_be_seen_and_answered(page, agent, widgets, tmp_path):
    def becomes(expression, value):
        wait_for(lambda: agent.call("browser:evaluate", expression=expression)["value"] == value)

    prompt = page.locator(".prompt")
    agent.call("browser:click", selector="#ask")
    expect(prompt).to_contain_text("Your name?")
    expect(button(page, "OK")).to_be_disabled()
    take_over(page)
    page.get_by_label("Answer").fill("Ada")
    button(page, "OK").click()
    expect(prompt).to_have_count(0)
    becomes("answer", "Ada")

    widgets(0)
    prompt.locator("select").select_option(label="Large")
    becomes("size.value", "Large")
    widgets(1)
    prompt.locator("[type=date]").fill("2030-12-31")
    becomes("day.value", "2030-12-31")

    widgets(2)
    (tmp_path / "cv.txt").write_text("Zoë")
    with page.expect_file_chooser() as chooser:
        button(page, "From this computer").click()
    chooser.value.set_files(tmp_path / "cv.txt")
    becomes("cv.files[0]?.text()", "Zoë")
    expect(prompt).to_have_count(0)

    widgets(4)
    expect(prompt).to_contain_text("The page says: Saved")
    button(page, "OK").click()
    widgets(5)
    wait_for_colour(page, 600, 300, (200, 30, 30))
    button(page, "Widgets").click()
    wait_for_colour(page, 600, 300, (30, 30, 200))


def test_a_person_logs_in_while_the_agent_waits(page, agent, widgets):
    name = "Augusta Ada King, Countess of Lovelace"
    waiting = agent.start("browser:wait", text=f"Hello, {name}", timeout=600)
    take_over(page)
    widgets(6, click_count=6)
    widgets(7)
    page.keyboard.type(f"{name}\n")
    agent.finish(waiting)
    assert agent.call("browser:evaluate", expression="clicks")["value"] == 6
    assert "Lovelace" not in str(
        [call for call in agent.call("session:history")["calls"] if call.get("guest")]
    )

    widgets(5)
    wait_for_colour(page, 600, 300, (200, 30, 30))
    assert "tab_opened" in [event["type"] for event in agent.call("browser:snapshot")["events"]]

    button(page, "Files").click()
    agent.drop()
    expect(page.locator(".banner:visible")).to_contain_text("ended")
    button(page, "Desktop").click()
    expect(page.get_by_text("The session is over.")).to_be_visible()
    button(page, "Browser").click()
    expect(button(page, "Reload")).to_be_disabled()


def test_a_browser_starts_only_when_asked_and_has_an_address_bar(page, gateway, agent):
    agent.call("file:write", path="form.html", content=FORM)
    join(page, gateway, agent, "Browser")
    expect(button(page, "Start the browser")).to_be_visible()
    assert agent.call("session:info")["resources"] == ["file"]
    take_over(page)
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
    expect(page.get_by_label("Program").last).to_be_disabled()
    take_over(page)
    waiting = agent.start("vm:wait", seconds=600)
    page.get_by_label("Program").last.fill("xterm -fullscreen -bg '#1e1ec8' -e bash record")
    page.keyboard.press("Enter")
    wait_for_colour(page, 400, 300, (30, 30, 200))
    agent.sh("until [ -e input ]; do sleep .02; done")
    page.get_by_label("Program").last.fill("sleep 600")  # which opens no window
    page.keyboard.press("Enter")
    expect(page.locator(".card:visible", has_text="sleep 600")).to_contain_text("Result")
    [launch] = [c for c in agent.call("session:history")["calls"] if "sleep 600" in str(c)]
    assert launch["params"]["timeout"] < 1

    page.mouse.click(*point_at(page, 400, 300))
    page.mouse.click(*point_at(page, 400, 300), button="right")
    page.mouse.wheel(0, 100)
    wait_for(lambda: "<65;" in agent.sh("cat input", raw=True))
    page.keyboard.type("Hi there!")
    page.keyboard.press("Control+g")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    wait_for(lambda: agent.sh("cat input", raw=True).endswith("\r"))

    assert agent.call("call:cancel", id=waiting)["cancelled"]
    agent.call("vm:click", x=400, y=300)
    wait_for(lambda: agent.sh("cat input", raw=True).endswith("m"))
    ours, theirs = agent.sh("cat input", raw=True).split("\r")
    cell = theirs.removeprefix("\x1b[<0;").partition("M")[0]
    mouse = [(0, "M"), (0, "m"), (2, "M"), (2, "m"), (65, "M")]
    reports = "".join(f"\x1b[<{number};{cell}{way}" for number, way in mouse)
    assert ours == f"{reports}Hi there!\x07\x1b[A"
