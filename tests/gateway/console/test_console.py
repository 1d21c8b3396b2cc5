"""The console in Chromium: signing in, sessions, the terminal, files, forms and frames."""

import os
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driving import (
    button,
    join,
    sign_in,
    take_over,
    terminal,
    through,
    type_line,
)
from tests.gateway.relay import Relay
from tests.harness import run_gateway, wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PLUGIN = '''
from typing import Literal
from sandbox.server.backends.tools import register_api_tool

@register_api_tool("order")
async def order(
    dish: str,
    count: int,
    size: Literal["small", "large"] = "small",
    tip: float | None = None,
    hot: bool = True,
    extras: list[str] | None = None,
    emit=None,
) -> str:
    """Order a <b>meal</b>."""
    await emit("progress", {"message": "Cooking"})
    return repr([dish, count, size, tip, hot, extras])
'''


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gateway")
    (directory / "menu.py").write_text(PLUGIN)
    cook = {"token": "the cook's+token/=", "tools": ["order"]}
    config = {
        "server": {"drain_timeout": 0, "tokens": {"cook": cook}},
        "plugins": ["menu"],
        "resources": {"bash": {}, "file": {}},
    }
    with run_gateway(directory, config) as running:
        yield running


@pytest.fixture
def first_start(tmp_path):
    """A gateway that has made up its own token, and so prints it."""
    config = {"server": {"drain_timeout": 0}, "resources": {"bash": {}}}
    with run_gateway(tmp_path, config, env={"TOWLINE_TOKEN": None}) as running:
        yield running


def test_the_printed_link_opens_a_shell_and_leaves_no_token_in_sight(first_start, page):
    link, home, token = re.search(r"((http://\S+)#token=(\S+))", first_start.banner).groups()
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("websocket", lambda socket: addresses.append(socket.url))
    page.goto(link)
    type_line(page, r"printf '\e[38;2;1;200;3m%s\e[0m\n' $((6 * 7))")
    expect(terminal(page).get_by_text("42", exact=True)).to_have_css("color", "rgb(1, 200, 3)")
    expect(terminal(page)).to_have_css("font-size", "13px")

    assert page.url == home
    assert all(home.removeprefix("http") in url for url in addresses)
    assert not any(token in url for url in addresses)

    page.reload()
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_it_asks_for_a_token_and_offers_only_what_that_may_do(page, gateway):
    page.goto(f"http://127.0.0.1:{gateway.port}/")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator(".problem")).to_contain_text("The token is wrong")
    page.get_by_label("Token").fill("the cook's+token/=")
    page.keyboard.press("Enter")
    expect(page.locator(".tab")).to_have_text(["Tools", "Frames"])
    expect(page.locator(".entry")).to_have_text(["order"])


def test_the_terminal_follows_the_window_and_survives_a_drop(page, gateway):
    def columns(mark):
        type_line(page, f"echo {mark}=$(stty size | cut -d' ' -f2).")
        expect(terminal(page)).to_contain_text(found := re.compile(rf"{mark}=(\d+)\."))
        return int(found.search(terminal(page).inner_text())[1])

    with Relay(gateway.port) as relay:
        page.goto(f"http{relay.url[2:]}/#token={gateway.token}")
        expect(terminal(page)).to_contain_text("/workspace")
        wide = columns("wide")
        assert wide > 100
        relay.cut()
        assert columns("again") == wide
        page.set_viewport_size({"width": 920, "height": 600})
        wait_for(lambda: terminal(page).bounding_box()["width"] < 700)
        assert columns("narrow") < 90
    expect(page.locator("h1 + .badge")).to_have_text("Reconnecting")


@pytest.mark.slow
def test_the_terminal_outlasts_a_flood_and_echoes_each_key_once(page, gateway):
    sign_in(page, gateway)
    type_line(page, "yes 'a line of output' | head -c 6000000; clear; PS1='ready> '")
    expect(terminal(page)).to_have_text("ready>")
    for count in range(1, 4):
        page.keyboard.press("x")
        expect(terminal(page)).to_have_text(f"ready> {'x' * count}")


def test_a_joined_session_carries_on_after_a_drop(page, gateway, agent):
    with Relay(gateway.port) as relay:
        join(page, through(relay, gateway), agent)
        take_over(page)
        button(page, "New shell").click()
        type_line(page, "kept=$((6 * 7)); echo set $kept")
        expect(terminal(page)).to_contain_text("set 42")
        relay.cut()
        type_line(page, "echo still $kept")
        expect(terminal(page)).to_contain_text("still 42")


def test_it_follows_a_session_to_its_end_and_changes_nothing(page, gateway, agent):
    join(page, gateway, agent)
    expect(page.get_by_text("No terminal yet").last).to_be_visible()
    assert agent.call("session:info")["resources"] == []

    call = agent.start("bash:run", command="echo early; until [ -e go ]; do sleep .02; done; false")
    card = page.locator(".card:visible").first
    expect(card.locator(".output")).to_have_text("early")
    expect(page.locator(".session[aria-current=true]")).to_contain_text("bash:run")
    agent.call("file:write", path="go", content="")
    agent.finish(call)
    expect(card).to_contain_text("Exit code 1")

    fresh = agent.call("session:reset")["id"]
    expect(page.locator(".session-id:visible")).to_have_text(fresh)
    agent.drop()
    expect(page.locator(".banner:visible")).to_contain_text("The session has ended")
    expect(page.locator(".session", has_text="the agent")).to_have_count(0)
    expect(card).to_contain_text("early")


def test_an_agents_job_gets_no_keys_until_it_is_taken_over(page, gateway, agent):
    asks_where_the_cursor_is = r"printf 'name?\e[6n '; read name; echo got $name."
    job = agent.call("bash:start", command=asks_where_the_cursor_is, pty=True)["job"]
    join(page, gateway, agent)
    expect(terminal(page)).to_contain_text("name?")
    page.locator(".xterm:visible").click()
    page.keyboard.type("too soon\n")
    button(page, "Take over").click()
    type_line(page, "Ada")
    expect(terminal(page)).to_contain_text("Ended with exit code 0")
    assert "got Ada." in agent.call("bash:read", job=job)["stdout"]
    expect(page.locator(".card:visible strong")).to_have_text(["bash:start", "bash:read"])


def test_what_an_agent_says_stays_text_everywhere(page, gateway):
    name = MARKUP.replace("/", "")
    with gateway.connect(f"label={MARKUP.replace(' ', '%20')}") as agent:
        join(page, gateway, agent, "Frames")
        agent.call("file:write", path=name, content=MARKUP)
        agent.bash(f"echo '{MARKUP}'")
        agent.error("file:read", path=f"missing {MARKUP}")
        for place in ("h1", ".session[aria-current=true]", ".card .output", ".card .problem"):
            expect(page.locator(f"{place}:visible")).to_contain_text(MARKUP)
        page.locator(".frame[data-kind=event] summary").click()
        expect(page.locator(".frame pre")).to_contain_text(MARKUP)
        button(page, "Files").click()
        page.locator(".entry:visible", has_text=name).click()
        expect(page.locator(".contents")).to_have_text(MARKUP)
        expect(page.locator("b, img[src=x]")).to_have_count(0)


def test_files_are_browsed_uploaded_and_downloaded(page, gateway, agent, tmp_path):
    agent.sh("mkdir docs; echo mine > docs/kept.txt")
    join(page, gateway, agent, "Files")
    take_over(page)
    button(page, "docs").click()
    expect(page.locator(".entry:visible")).to_contain_text(["kept.txt"])

    (tmp_path / "kept.txt").write_text("theirs")
    (tmp_path / "data.bin").write_bytes(content := b"\0" + os.urandom(1_500_000))
    questions = []
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    with page.expect_file_chooser() as chooser:
        button(page, "Upload").click()
    chooser.value.set_files([tmp_path / "kept.txt", tmp_path / "data.bin"])
    page.locator(".entry:visible", has_text="data.bin").click()
    with page.expect_download() as download:
        button(page, "Download").click()

    assert download.value.suggested_filename == "data.bin"
    assert download.value.path().read_bytes() == content
    assert questions == ["Replace /workspace/docs/kept.txt?"]
    assert agent.sh("cat docs/kept.txt") == "mine\n"


def test_a_form_is_made_from_a_plugins_schema(page, gateway):
    sign_in(page, gateway)
    button(page, "Tools").click()
    button(page, "order").click()
    expect(page.locator(".tool")).to_contain_text("Order a <b>meal</b>.")
    button(page, "Run").click()
    expect(page.locator(".outcome")).to_contain_text(re.compile("InvalidParams.*count"))

    page.locator("[name=dish]").fill("007")
    page.locator("[name=count]").fill("0")
    button(page, "Run").click()
    expect(page.locator(".result")).to_contain_text("['007', 0, 'small', None, True, None]")

    page.locator("[name=size]").select_option(label="large")
    page.locator("[name=hot]").select_option(label="false")
    page.locator("[name=tip]").fill("1.5")
    page.locator("[name=extras]").fill("[salt]")
    button(page, "Run").click()
    expect(page.locator(".outcome")).to_contain_text("extras is not JSON")
    page.locator("[name=extras]").fill('["salt"]')
    page.keyboard.press("Control+Enter")
    expect(page.locator(".result")).to_contain_text("['007', 0, 'large', 1.5, False, ['salt']]")


def test_a_forms_call_streams_and_can_be_cancelled(page, gateway, agent):
    join(page, gateway, agent, "Tools")
    button(page, "bash:run").click()
    take_over(page)
    page.locator("[name=command]").fill("echo begun; sleep 600")
    button(page, "Run").click()
    expect(page.locator(".outcome")).to_contain_text("begun")
    button(page, "Cancel").click()
    assert agent.sh("echo free") == "free\n"


@pytest.mark.slow
def test_the_logs_stay_bounded_under_a_flood(page, gateway, agent):
    join(page, gateway, agent, "Frames")
    for count in range(600):
        agent.call("order", dish="soup", count=count)
    expect(page.locator(".frame:visible").last).to_contain_text("['soup', 599,")
    expect(page.locator(".frame:visible")).to_have_count(1000)
    expect(page.locator(".card:visible")).to_have_count(600)
    expect(page.locator(".card:visible").last).to_be_in_viewport()
    page.locator("[aria-label='Filter frames']:visible").fill("'soup', 598,")
    expect(page.locator(".frame:visible")).to_have_count(1)


def test_a_shared_view_is_read_only_and_opens_once(new_page, gateway, agent):
    owner, viewer = new_page(), new_page()
    agent.sh("echo before the link")
    join(owner, gateway, agent)
    button(owner, "Share view").click()
    link = owner.get_by_label("Link").input_value()
    assert gateway.token not in link

    viewer.goto(link)
    expect(viewer.get_by_text("Read-only")).to_be_visible()
    agent.sh("echo for all to see")
    expect(viewer.locator(".card .output")).to_have_text("for all to see")
    expect(viewer.get_by_role("button")).to_have_text(["Activity", "Frames", "Pause", "Clear"])

    viewer.goto(link)
    expect(viewer.locator(".problem")).to_contain_text("Ask for a new link")

    owner.goto(link)
    button(owner, "Back to your console").click()
    expect(button(owner, "Sign out")).to_be_visible()


def test_a_view_resumes_and_opening_one_signs_nobody_out(page, gateway, agent):
    agent.sh("echo one")
    id = agent.call("session:info")["id"]
    ticket = agent.call("ticket:create", watch=id, history=True)["ticket"]
    with Relay(gateway.port) as relay:
        sign_in(page, through(relay, gateway))
        expect(button(page, "Sign out")).to_be_visible()
        sign_in(page, through(relay, gateway), ticket)
        expect(page.get_by_text("Read-only")).to_be_visible()
        expect(page.locator(".card .output")).to_have_text(["one"])
        relay.cut()
        agent.sh("echo two")
        expect(page.locator(".card .output")).to_have_text(["one", "two"])
        page.reload()
        expect(button(page, "Sign out")).to_be_visible()


def test_the_keyboard_is_not_trapped_in_the_terminal(page, gateway):
    in_terminal = page.locator(".xterm-helper-textarea:focus")
    page.goto(f"http://127.0.0.1:{gateway.port}/")
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type(f"{gateway.token}\n")
    expect(in_terminal).to_have_count(1)
    page.keyboard.press("Shift+Tab")
    expect(in_terminal).to_have_count(0)
    page.keyboard.press("Tab")
    type_line(page, "touch completed")
    page.keyboard.type("echo again compl")
    page.keyboard.press("Tab")  # once typed in, it keeps Tab
    expect(terminal(page)).to_contain_text("again completed")
    expect(page.get_by_text("Shift+Esc leaves the terminal.")).to_be_visible()
    page.keyboard.press("Shift+Escape")
    expect(button(page, "Terminal")).to_be_focused()


def test_sixty_sessions_are_told_apart_and_filtered_on_a_phone(page, gateway):
    labels = [f"bench/project__project-{11020 + number}" for number in range(60)]
    with ExitStack() as stack:
        for label in labels:
            stack.enter_context(gateway.connect(f"label={label}"))
        page.set_viewport_size({"width": 400, "height": 760})
        sign_in(page, gateway)
        button(page, "Sessions").click()
        names = page.locator(".session:visible strong", has_text="bench")
        expect(names).to_have_text(labels)
        assert names.evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")
        page.get_by_label("Filter sessions").fill("47")
        expect(names).to_have_text(["bench/project__project-11047"])
        names.click()
        expect(page.get_by_role("heading", level=1)).to_have_text("bench/project__project-11047")
        expect(button(page, "Take over")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == 400


@pytest.mark.slow
def test_a_page_is_told_that_the_gateway_is_full(page, tmp_path):
    with run_gateway(tmp_path, {"server": {"max_sessions": 1}, "resources": {}}) as gateway:
        with gateway.connect():
            sign_in(page, gateway)
            expect(page.locator(".problem")).to_contain_text("server.max_sessions")
            sockets = []
            page.on("websocket", lambda socket: sockets.append(socket))
            page.evaluate(
                """async (token) => {
                    const { connect } = await import("/towline.js");
                    window.waiting = connect("/", { token }).then((session) => session.close());
                }""",
                gateway.token,
            )
            wait_for(lambda: page.evaluate("1") and len(sockets) > 1)  # it has tried again
        page.evaluate("waiting")
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_have_text("Your session")


def test_progress_reads_as_its_message_and_stopping_a_job_is_no_failure(page, gateway, agent):
    join(page, gateway, agent)
    agent.call("bash:stop", job=agent.call("bash:start", command="sleep 600")["job"])
    agent.call("order", dish="soup", count=1)
    expect(page.locator(".card:visible .output:visible")).to_contain_text("Cooking ['soup', 1,")
    expect(page.locator(".card:visible .dot[data-state=done]")).to_have_count(3)
