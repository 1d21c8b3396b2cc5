"""The console on an agent's session: its history, taking over, jobs, files, and what is stored."""

import io
import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driving import (
    button,
    cards,
    join,
    row_of,
    sign_in,
    switch_away,
    switch_to,
    take_over,
    terminal,
    through,
    type_line,
)
from tests.gateway.relay import Relay
from tests.harness import wait_for

UNTIL_GO = "until [ -e go ]; do sleep .02; done"
THREE_PLOTS = """
import matplotlib.pyplot as plt
for size in (1, 2, 3):
    plt.figure(figsize=(size, 1))
    plt.show()
print("printed")
6 * 7
"""


@pytest.fixture(scope="module")
def config():
    resources = {"bash": {}, "file": {}, "code": {}}
    return {"server": {"drain_timeout": 0}, "history": {"record": True}, "resources": resources}


def accept_dialogs(page):
    page.on("dialog", lambda dialog: dialog.accept())


def test_history_is_whole_on_arrival_on_return_and_after_a_drop(page, gateway, agent):
    agent.sh("sleep 1.1; echo 0")
    for number in range(1, 10):
        agent.sh(f"echo {number}")
    midway = agent.start("bash:run", command=f"echo 10; {UNTIL_GO}")
    agent.next_event(midway)
    outputs = cards(page).locator(".output:visible")
    with Relay(gateway.port) as relay:
        join(page, through(relay, gateway), agent)
        expect(outputs).to_have_text([str(number) for number in range(11)])
        seconds = agent.call("session:history")["calls"][0]["seconds"]
        assert float(cards(page).first.locator(".verdict").inner_text()[:-2]) == pytest.approx(
            seconds, abs=0.06
        )
        expect(cards(page).last).to_contain_text("running")
        switch_away(page)
        switch_to(page, agent)
        expect(outputs).to_have_count(11)
        relay.cut()
        agent.sh("touch go; echo 11", shell="other")
        expect(outputs).to_have_text([str(number) for number in range(12)])
        expect(cards(page).locator(".dot[data-state=done]")).to_have_count(12)


def test_each_card_says_what_happened(page, gateway):
    with gateway.connect(f"max_frame={2**24}", max_size=None) as agent:
        join(page, gateway, agent)
        agent.call("bash:exec", argv=["sh", "-c", "seq 900000; exit 3"])
        agent.call("code:run", code=THREE_PLOTS)
        agent.error("no:such")
        agent.call("file:write", path="note", content="what it says")
        agent.call("file:read", path="note")
        agent.call("session:checkpoint", name=None, wait=5)
        for _ in "live", "from history":
            large, cell, unknown, _, read, saved = (cards(page).nth(index) for index in range(6))
            expect(saved.locator(".subject")).to_have_text("wait=5")
            expect(read.locator(".output")).to_have_text("what it says")
            expect(large).to_contain_text("Exit code 3")
            expect(cell.locator(".output")).to_have_text("printed\n42")
            expect(cell.locator("img")).to_have_count(3)
            for failed in large, unknown:
                expect(failed.locator(".dot")).to_have_attribute("data-state", "failed")
            switch_away(page)
            switch_to(page, agent)


def test_a_card_shows_progress_beside_output_in_base64(page, gateway):
    sign_in(page, gateway)
    page.evaluate("""async () => {
        const { Card } = await import("/app/card.js");
        const card = new Card({ method: "bash:exec", params: { encoding: "base64" }, started: 0 });
        card.add({ type: "progress", data: { message: "Pulling" } });
        card.add({ type: "stdout", data: btoa("hello") });
        document.body.append(card.element);
    }""")
    expect(page.locator("body > .card .output")).to_have_text("Pulling\nhello")


def test_nothing_reaches_the_agent_without_taking_over_and_then_all_can(page, gateway, agent):
    agent.call("bash:start", command="sleep 600")
    running = agent.start("bash:run", command="sleep 600")
    join(page, gateway, agent)
    usage = re.compile(r"\d+ MB · \d+% CPU")
    expect(row_of(page, agent)).to_contain_text(usage)
    expect(page.locator(".facts:visible")).to_contain_text(usage)
    acting = {
        "Terminal": ["Stop", "New shell", "End", "Cancel this call"],
        "Files": ["Upload", "Download this folder"],
        "Previews": ["Expose"],
        "Checkpoints": ["Save a checkpoint"],
        "Tools": ["Run"],
    }

    def expect_all(enabled):
        for tab, names in acting.items():
            button(page, tab).click()
            if tab == "Tools":
                button(page, "bash:jobs").click()
            for name in names:
                expect(button(page, name)).to_be_enabled(enabled=enabled)

    expect_all(enabled=False)
    page.locator(".tool:visible").dispatch_event("keydown", {"key": "Enter", "ctrlKey": True})
    take_over(page)
    expect_all(enabled=True)
    guests = {c["method"] for c in agent.call("session:history")["calls"] if c.get("guest")}
    assert guests <= {"bash:watch", "bash:attach", "file:list", "file:watch"}

    switch_away(page)
    switch_to(page, agent)
    expect(button(page, "End")).to_be_disabled()
    take_over(page)
    button(page, "Cancel this call").click()
    assert agent.failure(running).code == -32800
    expect(page.locator(".chip:visible .dot[data-state=done]")).to_have_count(1)
    accept_dialogs(page)
    button(page, "End").click()
    expect(page.locator(".banner:visible")).to_contain_text("ended")
    expect(page.locator(".chip:visible .dot[data-state=done]")).to_have_count(0)
    for name in "Take over", "Share view", "End", "New shell":
        expect(button(page, name)).to_be_disabled()


def test_a_job_keeps_the_agents_size_except_while_it_is_taken_over(page, gateway, agent):
    def size():
        [job, *_] = agent.call("bash:jobs")["jobs"]
        return job["cols"], job["rows"]

    def expect_the_agents_screen():
        def lines(text):
            return [line.rstrip() for line in text.replace("\xa0", " ").rstrip().split("\n")]

        rows = terminal(page).locator("> div")
        wait_for(
            lambda: (
                lines("\n".join(rows.all_text_contents()))
                == lines(agent.call("bash:read", job=job, screen=True)["screen"])
            )
        )
        expect(rows).to_have_count(size()[1])

    agent.sh("for n in $(seq 99); do seq -s ' ' $n $((n + 40)); done > long")
    job = agent.call("bash:start", command="less long", pty=True)["job"]
    agent.call("bash:read", job=job, pattern="long")
    join(page, gateway, agent)
    expect_the_agents_screen()
    agent.call("bash:resize", job=job, cols=60, rows=20)
    expect_the_agents_screen()
    for hand_back in (
        button(page, "Hand back").click,
        lambda: page.keyboard.press("Shift+Escape"),
        lambda: switch_away(page),
        page.reload,
    ):
        switch_to(page, agent)
        take_over(page)
        wait_for(lambda: page.evaluate("1") and size() != (60, 20))
        hand_back()
        wait_for(lambda: page.evaluate("1") and size() == (60, 20))


def test_a_job_without_a_terminal_takes_lines_and_its_end_shows(page, gateway, agent):
    agent.call("bash:start", command=UNTIL_GO)
    agent.call("bash:start", command="read name; echo got $name.")
    join(page, gateway, agent)
    take_over(page)
    expect(page.get_by_text("This job has no terminal")).to_be_visible()
    page.keyboard.type("Ada\n")
    expect(terminal(page)).to_contain_text("got Ada.")
    expect(button(page, "Stop")).to_have_count(0)
    expect(page.get_by_label("Input").last).to_be_hidden()
    agent.sh("touch go")  # which ends the job that is not shown
    expect(page.locator(".chip:visible .dot[data-state=idle]")).to_have_count(2)


def test_files_are_live_and_folders_go_both_ways(page, gateway, agent, tmp_path):
    join(page, gateway, agent, "Files")
    expect(page.get_by_text("hasn't started its box").last).to_be_visible()
    assert not agent.call("session:info")["box"]
    agent.sh("echo first > log")
    page.locator(".entry:visible", has_text="log").click()
    expect(page.locator(".contents")).to_have_text("first")
    agent.sh("echo second > log; touch new")
    expect(page.locator(".contents")).to_have_text("second")
    expect(page.locator(".entry:visible .name")).to_have_text(["log", "new"])

    (tmp_path / "site/empty").mkdir(parents=True)
    (tmp_path / "site/ü.txt").write_text("dropped")
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path / "site")], "dragOperationsMask": 1}

    def drop():
        for step in "dragEnter", "dragOver", "drop":
            event = {"type": step, "x": 600, "y": 500, "data": data}
            devtools.send("Input.dispatchDragEvent", event)

    drop()
    expect(page.locator(".notice")).to_contain_text("Take over first")
    take_over(page)
    drop()
    button(page, "site").click()
    expect(page.locator(".entry:visible .name")).to_have_text(["empty", "ü.txt"])
    with page.expect_download() as download:
        button(page, "Download this folder").click()
    with tarfile.open(fileobj=io.BytesIO(download.value.path().read_bytes())) as packed:
        assert sorted(packed.getnames()) == ["./site", "./site/empty", "./site/ü.txt"]
        assert packed.extractfile("./site/ü.txt").read() == b"dropped"


def test_work_finishes_after_a_switch_to_another_session(page, gateway, agent, tmp_path):
    agent.sh("echo kept > old")
    join(page, gateway, agent, "Files")
    take_over(page)
    page.locator(".entry:visible", has_text="old").click()
    expect(page.locator(".contents")).to_have_text("kept")
    # File calls take turns, so this endless search holds both transfers up.
    agent.sh("printf 'a%.0s' $(seq 60) > slow")
    holder = agent.start("file:search", path="slow", pattern="(a+)+b|(a+)+c")
    (tmp_path / "new").write_text("uploaded")
    with page.expect_download() as download:
        button(page, "Download").click()
        page.locator("input[type=file]").last.set_input_files(tmp_path / "new")
        button(page, "Tools").click()
        button(page, "bash:run").click()
        page.locator("[name=command]").fill(f"{UNTIL_GO}; echo ran > result")
        button(page, "Run").click()
        switch_away(page)
        assert agent.call("call:cancel", id=holder)["cancelled"]
    assert download.value.path().read_text() == "kept\n"
    agent.sh("touch go", shell="other")
    wait_for(lambda: agent.bash("cat new result", shell="other")["stdout"] == "uploadedran\n")


def test_a_preview_is_framed_and_takes_input_only_when_taken_over(page, gateway, agent):
    app = "<button onclick='this.textContent++' style='width: 99vw; height: 99vh'>0</button>"
    agent.call("file:write", path="index.html", content=app)
    job = agent.call("bash:start", command="python3 -um http.server 3000")["job"]
    agent.call("bash:read", job=job, pattern="Serving")
    join(page, gateway, agent, "Previews")
    expect(page.get_by_text("No previews").last).to_be_visible()
    agent.call("port:expose", port=3000)
    counter = page.frame_locator("iframe").locator("button")
    expect(counter).to_have_text("0")
    page.mouse.click(600, 500)
    expect(button(page, "Open in a tab")).to_be_disabled()
    # A page may take the focus by itself, as many do for their first field.
    button(page, "Activity").focus()
    counter.evaluate("button => (button.focus(), new Promise(done => setTimeout(done, 100)))")
    expect(button(page, "Activity")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".activity:visible")).to_have_count(0)
    expect(counter).to_have_text("0")
    take_over(page)
    with page.context.expect_page() as opened:
        button(page, "Open in a tab").click()
    expect(opened.value.locator("button")).to_have_text("0")
    assert opened.value.evaluate("opener") is None
    opened.value.close()
    counter.click()
    expect(counter).to_have_text("1")
    assert "top-navigation" not in page.locator("iframe").get_attribute("sandbox")
    policy = page.request.get(page.url).headers["content-security-policy"]
    assert policy.endswith(f"; frame-src http://*.localhost:{gateway.port}")
    button(page, "Close port").click()
    expect(page.locator("iframe")).to_have_count(0)


def test_a_checkpoint_is_saved_and_forked(page, gateway, agent):
    agent.sh("echo saved > state")
    join(page, gateway, agent, "Checkpoints")
    take_over(page)
    page.get_by_label("Checkpoint name").last.fill("before")
    button(page, "Save a checkpoint").click()
    expect(page.locator(".stored-row:visible")).to_contain_text("before")
    agent.sh("echo later > state")
    button(page, "Fork").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("fork of before")
    type_line(page, "echo has $(cat state); rm state")
    expect(terminal(page)).to_contain_text("has saved")
    assert agent.sh("cat state") == "later\n"
    switch_to(page, agent)
    page.locator(".session", has_text="fork of before").click()
    expect(terminal(page)).to_contain_text("has saved")


def test_recordings_and_workspaces_are_opened_and_deleted(page, gateway):
    with gateway.connect("label=yesterday&workspace=notes") as agent:
        agent.bash("echo remembered | tee todo; false")
    sign_in(page, gateway)
    page.locator(".session", has_text="Stored").click()
    recording = page.locator(".stored-row", has_text="yesterday")
    wait_for(lambda: button(page, "Refresh").click() or "1 calls" in recording.inner_text())
    recording.get_by_role("button", name="Open").click()
    expect(cards(page).locator(".output")).to_have_text("remembered")
    expect(cards(page)).to_contain_text("Exit code 1")
    button(page, "All recordings").click()
    accept_dialogs(page)
    recording.get_by_role("button", name="Delete").click()
    expect(recording).to_have_count(0)

    button(page, "Workspaces").click()
    expect(page.locator(".stored-row:visible strong")).to_have_text("notes")
    button(page, "Open").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("workspace notes")
    type_line(page, "echo it $(cat todo)")
    expect(terminal(page)).to_contain_text("it remembered")
