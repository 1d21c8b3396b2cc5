"""Reads Playwright's errors, which differ only in their wording. No other module relies on that.

When the wording changes, an error is passed on with less advice, and the tests of this module fail.
"""

from __future__ import annotations

import re
from enum import Enum

from sandbox.server.backends import InvalidParams, TimedOut, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import MAX_MESSAGE_CHARS


class Cause(Enum):
    """Failures that a tool handles itself, each with the words that identify it."""

    DOWNLOAD_STARTED = "Download is starting"
    REDIRECTED_BY_PAGE = "interrupted by another navigation"
    UNKNOWN_KEY = "Unknown key"
    NO_SUCH_OPTION = "did not find some options"
    #: Chromium says this while it replaces a GPU process that has crashed.
    CAPTURE_FAILED = "Unable to capture screenshot"

    def matches(self, error: pw.Error) -> bool:
        return self.value in error.message


def network_error(error: pw.Error) -> str | None:
    """Chromium's code for a failed navigation, such as `net::ERR_EMPTY_RESPONSE`."""
    found = re.search(r"net::\w+", error.message)
    return found[0] if found else None


def startup_error(error: pw.Error) -> str:
    """Why Chromium did not start: the first line of its stderr, or else of the error."""
    stderr = re.findall(r"\[err\] (?:\[\S+\] )?(.+)", error.message)
    return str((stderr or error.message.splitlines())[0][:300])


def explain(error: pw.Error) -> ToolError:
    """Keep the cause from one of Playwright's messages, and drop its log of steps."""
    # It quotes elements with their attributes and names, either of which can hold a password.
    text = re.sub(r"(?m) aka (get_by_\w+|locator)\(.*$", "", clean(error.message))
    text = re.sub(r'(?i)<input (?=.*type="password").*/>', '<input type="password"/>', text)
    message, _, log = text.partition("\nCall log:")
    message = re.sub(r"^(\w+\.\w+: )?(Error: )*", "", message.partition("\n    at ")[0]).strip()
    if isinstance(error, pw.TimeoutError):
        if re.search(r"performing \w+ action\s*$", log):
            return TimedOut("The action was done, but the page was slow to take it. Look again.")
        causes = re.findall(
            r"element is (?:not|outside) .+|<.+ pointer events|did not find .+", log
        )
        cause = causes[-1] if causes else "no element matches"
        return TimedOut(f"The element could not be used in time: {cause[:500]}.")
    if message.startswith("strict mode violation: "):
        matches = message.partition(": ")[2][:MAX_MESSAGE_CHARS]
        return InvalidParams(f"{matches}\nPass a ref, or end the selector with ` >> nth=0`.")
    if re.search(r"while parsing|Unknown (key|engine)|not a valid", message):
        return InvalidParams(message[:MAX_MESSAGE_CHARS])
    return ToolError(message[:MAX_MESSAGE_CHARS])
