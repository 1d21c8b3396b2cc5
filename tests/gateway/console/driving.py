"""Steps that the console's tests share."""

from types import SimpleNamespace

from playwright.sync_api import expect

from tests.harness import wait_for


def sign_in(page, gateway, token=None):
    page.goto(f"http{gateway.url[2:]}/#token={token or gateway.token}")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def join(page, gateway, agent, tab=None):
    """Open the console on the agent's session, and wait until it is being followed."""
    sign_in(page, gateway)
    switch_to(page, agent)
    if tab:
        button(page, tab).click()


def row_of(page, agent):
    return page.locator(f".session[title^='{agent.call('session:info')['id']}']")


def switch_to(page, agent):
    row_of(page, agent).click()
    shown = page.locator(".workspace:visible .session-id")
    expect(shown).to_have_text(agent.call("session:info")["id"])
    wait_until_watched(agent)


def switch_away(page):
    page.locator(".session", has_text="Your session").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Your session")


def take_over(page):
    button(page, "Take over").click()


def cards(page):
    return page.locator(".card:visible")


def through(relay, gateway):
    """The gateway, as reached by way of a relay."""
    return SimpleNamespace(url=relay.url, token=gateway.token)


def wait_until_watched(agent):
    id = agent.call("session:info")["id"]

    def running():
        sessions = agent.call("session:list")["sessions"]
        return next(session["running"] for session in sessions if session["id"] == id)

    wait_for(lambda: "session:watch" in running())


def terminal(page):
    return page.locator(".xterm-rows:visible")


def type_line(page, line):
    expect(page.locator(".xterm-helper-textarea:focus")).to_have_count(1)
    page.keyboard.type(f"{line}\n")


def screen(page):
    return page.locator("canvas:visible")


def point_at(page, x, y):
    """Where on the console's page the screen's pixel (x, y) is drawn."""
    box, width = screen(page).bounding_box(), screen(page).evaluate("canvas => canvas.width")
    scale = box["width"] / width
    return box["x"] + (x + 0.5) * scale, box["y"] + (y + 0.5) * scale


def wait_for_colour(page, x, y, colour):
    read = f"canvas => [...canvas.getContext('2d').getImageData({x}, {y}, 1, 1).data]"
    wait_for(
        lambda: all(
            abs(seen - wanted) < 12
            for seen, wanted in zip(screen(page).evaluate(read), (*colour, 255), strict=True)
        )
    )
