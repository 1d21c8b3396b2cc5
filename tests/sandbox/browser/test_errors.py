"""Each phrase that we look for in Playwright's errors, in an error that Playwright really gives."""

import time

import pytest
from playwright.sync_api import Error, sync_playwright

from sandbox.server.backends.resources.browser.page.errors import (
    Cause,
    explain,
    network_error,
    startup_error,
)
from schemas.errors import InvalidParams, TimedOut, ToolError
from tests.rigs.chromium import executable

FORM = """<select><option>a</select><button disabled>b</button><p>c<p>d
    <input type=password value=hunter2><input type=password value=hunter2>
    <a id=under>e</a><a id=slow onclick="for (const end = Date.now() + 4000; Date.now() < end;);"
    style="position: relative; z-index: 1">f</a><div style="position: fixed; inset: 0"></div>"""


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as running:
        yield running


@pytest.fixture(scope="module")
def browser(playwright):
    return playwright.chromium.launch(executable_path=executable())


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        page.set_content(FORM)
        yield page


def error_of(function, *arguments, **options):
    with pytest.raises(Error) as caught:
        function(*arguments, **options)
    return caught.value


def timeout_of(function, *arguments, saying):
    """Explain an action's timeout. A busy machine needs longer to find out what is in the way."""
    for timeout in (200, 2000, 10_000):
        error = error_of(function, *arguments, timeout=timeout)
        if saying in str(explain(error)):
            assert isinstance(explain(error), TimedOut)
            return error
    pytest.fail(error.message)


def test_a_navigation_that_becomes_a_download(page, site):
    url = site.add("a", headers={"Content-Disposition": "attachment"})
    assert Cause.DOWNLOAD_STARTED.matches(error_of(page.goto, url))


def test_a_navigation_that_the_page_redirects(page, site):
    def race():
        """The page leaves by itself, and stays too busy to finish that until ours has begun."""
        page.goto(site.add(""))
        page.evaluate("""setTimeout(() => {
            location = 'about:blank'; for (const end = Date.now() + 500; Date.now() < end;); })""")
        time.sleep(0.2)
        try:
            page.goto(site.add(""))
        except Error as error:
            return Cause.REDIRECTED_BY_PAGE.matches(error)
        return False

    assert any(race() for _ in range(10))


def test_a_network_error(page, site):
    url = site.add("", path="/loop", status=302, headers={"Location": "/loop"})
    assert network_error(error_of(page.goto, url)) == "net::ERR_TOO_MANY_REDIRECTS"


def test_an_unknown_key(page):
    error = error_of(page.keyboard.press, "é")
    assert Cause.UNKNOWN_KEY.matches(error) and isinstance(explain(error), InvalidParams)
    assert network_error(error) is None


def test_a_missing_option(page):
    error = timeout_of(page.select_option, "select", "z", saying="did not find")
    assert Cause.NO_SUCH_OPTION.matches(error)


@pytest.mark.parametrize(
    ("selector", "cause"),
    [("button", "is not enabled"), ("#under", "pointer events"), ("nav", "no element matches")],
)
def test_why_an_element_could_not_be_used(page, selector, cause):
    assert "Call log" in timeout_of(page.click, selector, saying=cause).message


def test_a_page_that_is_slow_to_take_a_click(page):
    error = error_of(page.click, "#slow", force=True, timeout=3000)
    assert "The action was done" in str(explain(error))


@pytest.mark.parametrize("selector", ["p[", "nonsense=p", "xpath=//["])
def test_a_malformed_selector(page, selector):
    assert isinstance(explain(error_of(page.locator(selector).count)), InvalidParams)


def test_several_matches_are_listed_without_their_passwords(page):
    error = error_of(page.locator("input").click)
    explained = explain(error)
    assert isinstance(explained, InvalidParams) and "nth=0" in str(explained)
    assert "hunter2" in error.message and "hunter2" not in str(explained)
    assert " aka " in error.message and " aka " not in str(explained)


def test_a_scripts_error_loses_its_prefix_and_stack(page):
    explained = explain(error_of(page.evaluate, "() => { throw new Error('mine') }"))
    assert (type(explained), str(explained)) == (ToolError, "mine")


def test_why_chromium_did_not_start(playwright, tmp_path):
    program = tmp_path / "chromium"
    program.write_text("#!/bin/sh\necho '[1:2:ERROR] No display' >&2; sleep 0.2; exit 1\n")
    program.chmod(0o700)
    error = error_of(playwright.chromium.launch, executable_path=program)
    assert startup_error(error) == "No display"
