"""Turns Playwright's errors into ones that a caller can act on."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from sandbox.server.backends import InvalidParams, TimedOut, ToolError
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import MAX_MESSAGE_CHARS

if TYPE_CHECKING:
    from playwright.async_api import Error


def explain(error: Error) -> ToolError:
    """Keep the cause from one of Playwright's messages, and drop its log of steps."""
    from playwright.async_api import TimeoutError

    # It quotes elements with their attributes and names, either of which can hold a password.
    text = re.sub(r"(?m) aka (get_by_\w+|locator)\(.*$", "", clean(error.message))
    text = re.sub(r'(?i)<input (?=.*type="password").*/>', '<input type="password"/>', text)
    message, _, log = text.partition("\nCall log:")
    message = re.sub(r"^(\w+\.\w+: )?(Error: )*", "", message.partition("\n    at ")[0]).strip()
    if isinstance(error, TimeoutError):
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
