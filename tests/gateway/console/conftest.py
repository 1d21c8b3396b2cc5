"""A real Chromium, in which any script error or breach of the security policy fails the test."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import TIMEOUT
from tests.rigs import needs

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(scope="module")
def chromium():
    """One for each module: while Playwright runs, its thread can start no other event loop."""
    executable = needs.program("chromium-headless-shell", "chromium-headless-shell")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--no-proxy-server"])
        yield browser
        browser.close()


@pytest.fixture
def new_page(chromium):
    faults = []

    def note(message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            faults.append(message.text)

    with chromium.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(TIMEOUT * 1000)
        context.on("weberror", lambda failure: faults.append(failure.error.stack))
        context.on("console", note)
        yield context.new_page
    assert faults == []


@pytest.fixture
def page(new_page):
    return new_page()


@pytest.fixture
def agent(gateway):
    """Somebody else's session, for the console to look at."""
    with gateway.connect("label=the%20agent") as connected:
        yield connected
