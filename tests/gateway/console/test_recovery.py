"""The console while its gateway hangs and restarts, and when its own session expires."""

import signal

import pytest
from playwright.sync_api import expect

from tests.gateway.console.driving import join, row_of, sign_in, terminal, type_line
from tests.harness import run_gateway

CONFIG = {"server": {"drain_timeout": 0}, "resources": {"bash": {}}}


def test_a_hang_and_a_restart_are_shown_and_recovered_from(page, tmp_path):
    status, trouble = page.locator("h1 + .badge:visible"), page.locator(".main > .banner")
    with run_gateway(tmp_path / "first", CONFIG) as gateway, gateway.connect("label=old") as agent:
        join(page, gateway, agent)
        gateway.process.send_signal(signal.SIGSTOP)
        try:
            expect(trouble).to_contain_text("doesn't answer")
            expect(status).to_have_text("No answer")
            expect(page.locator("[inert] .session")).to_contain_text("old")
        finally:
            gateway.process.send_signal(signal.SIGCONT)
        expect(status).to_have_text("Live")
        expect(trouble).to_be_hidden()
        gateway.process.kill()
        expect(status).to_have_text("Reconnecting")

    port = ["--port", str(gateway.port)]
    with (
        run_gateway(tmp_path / "second", CONFIG, arguments=port) as gateway,
        gateway.connect("label=new") as agent,
    ):
        # Well within the minute for which it would try to resume, if it weren't told.
        expect(row_of(page, agent)).to_be_visible(timeout=30_000)
        expect(status).to_have_text("Disconnected")
        expect(page.locator(".session strong")).to_have_text(["Your session", "Stored", "new"])
        expect(trouble).to_be_hidden()


@pytest.mark.slow
def test_an_expired_session_of_its_own_is_replaced(page, tmp_path):
    with run_gateway(tmp_path, CONFIG | {"server": {"max_lifetime": 8}}) as gateway:
        sign_in(page, gateway)
        first = page.locator(".session-id").inner_text()
        expect(page.locator(".notice")).to_contain_text("server.max_lifetime")
        expect(page.locator(".session-id")).not_to_have_text(first)
        type_line(page, "echo $((6 * 7))")
        expect(terminal(page)).to_contain_text("42")
