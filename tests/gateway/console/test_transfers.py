"""Transfers are all or nothing in the JavaScript client, and in the console in Chromium."""

import os

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driving import button, join
from tests.gateway.console.node import Node
from tests.harness import wait_for
from tests.sandbox.files.drafts import drafts_in_boxes

MB = 1024 * 1024


@pytest.fixture(scope="module")
def config():
    # A page that vanishes may come back, so its upload is kept for as long as its socket lingers.
    return {
        "server": {"max_linger": 3},
        "box": {"limits": {"disk_mb": 128}},
        "resources": {"bash": {}, "file": {}},
    }


@pytest.mark.slow
def test_in_node(gateway, tmp_path):
    Node(gateway, tmp_path).run("""
        const fs = await import("node:fs");
        const session = await open();
        const sh = async (command) => (await session.call("bash:run", { command })).stdout;
        const filled = (byte) => Buffer.alloc(8e6, byte);
        await sh("echo old > a");

        // More than may be unfinished at once, so each must have been dropped.
        for (let round = 0; round < 130; round++) {
            const stop = new AbortController();
            const options = { signal: stop.signal, onProgress: () => stop.abort() };
            const bytes = new Uint8Array(2_200_000);
            await assert.rejects(session.upload("a", bytes, options), towline.Cancelled);
        }
        fs.writeFileSync("source", filled(1));
        const onProgress = () => fs.appendFileSync("source", "more");
        const changing = session.upload("a", await fs.openAsBlob("source"), { onProgress });
        await assert.rejects(changing, /has changed/);
        await assert.rejects(session.upload("a", new Uint8Array(200e6)), towline.OverLimit);
        assert.equal(await sh("cat a; ls -A"), "old\\na\\n");

        await Promise.all([session.upload("a", filled(1)), session.upload("a", filled(2))]);
        const winner = await session.download("a");
        assert.ok(filled(1).equals(winner) || filled(2).equals(winner));

        const reused = filled(3);
        await session.upload("a", reused, { onProgress: () => reused.fill(4) });
        assert.ok(filled(3).equals(await session.download("a")));

        await sh("head -c 100M /dev/zero > a");
        let cut;
        const shrinking = session.download("a", { onProgress: () => (cut ??= sh(": > a")) });
        await assert.rejects(shrinking, /changed while/);
        await cut;
        await session.close();
    """)


@pytest.mark.parametrize("harm", ["leave", "change", "full disk"])
def test_an_upload_that_fails_in_the_console_leaves_the_old_file(
    page, gateway, agent, tmp_path, harm
):
    agent.sh("echo old > a")
    with (source := tmp_path / "a").open("wb") as file:
        file.truncate(100 * MB)
    if harm == "full disk":
        agent.sh("head -c 120M /dev/zero > ~/fill")
    join(page, gateway, agent, "Files")
    expect(page.locator(".entry:visible")).to_have_count(1)
    page.on("dialog", lambda dialog: dialog.accept())
    with page.expect_event("dialog"):
        page.get_by_role("region", name="Files").locator("input[type=file]").set_input_files(source)
    expect(page.locator(".toolbar .hint:visible")).to_contain_text("a: ")
    if harm == "leave":
        page.close()
    elif harm == "change":
        os.truncate(source, 101 * MB)
        expect(page.locator(".notice")).to_contain_text("has changed")
    else:
        expect(page.locator(".notice")).to_contain_text("disk_mb")
    wait_for(lambda: not drafts_in_boxes(gateway))
    assert agent.sh("head -c 9 a; ls -A") == "old\na\n"


def test_the_console_saves_nothing_of_a_file_that_changes(page, gateway, agent):
    agent.sh("truncate -s 64M a; (while sleep 0.01; do echo $RANDOM 1<> a; done) &> /dev/null &")
    saved = []
    page.on("download", lambda download: saved.append(download))
    join(page, gateway, agent, "Files")
    page.locator(".entry:visible").click()
    button(page, "Download").click()
    expect(page.locator(".notice")).to_contain_text("changed while")
    assert saved == []
