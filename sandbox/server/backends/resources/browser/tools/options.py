"""The tool that changes a session's browser options."""

from typing import Any

from msgspec import structs

from sandbox.server.backends import Box, tool
from sandbox.server.backends.resources.browser import saved_state
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.settings import (
    Geolocation,
    HttpCredentials,
    Locale,
    Permissions,
    TimeZone,
    UserAgent,
    Viewport,
)
from sandbox.server.backends.resources.browser.types import PageState


class OptionTools:
    @tool("browser:configure", secret_input=("http_credentials",))
    async def configure(
        self,
        viewport: Viewport | None = None,
        locale: Locale | None = None,
        timezone: TimeZone | None = None,
        user_agent: UserAgent | None = None,
        permissions: Permissions | None = None,
        geolocation: Geolocation | None = None,
        ignore_https_errors: bool | None = None,
        http_credentials: HttpCredentials | None = None,
        *,
        session_info: dict[str, Any],
        box: Box,
    ) -> PageState:
        """Change the browser's options. Cookies and storage are kept, and tabs load again.

        Args:
            timezone: Such as `Europe/Paris`.
        """
        actions: Actions = session_info["actions"]
        window = actions.window
        window.dialogs.require_none()
        given: dict[str, Any] = {
            "viewport": viewport,
            "locale": locale,
            "timezone": timezone,
            "user_agent": user_agent,
            "permissions": permissions,
            "geolocation": geolocation,
            "ignore_https_errors": ignore_https_errors,
        }
        changed = {name: value for name, value in given.items() if value is not None}
        options = structs.replace(window.options, **changed)
        credentials = http_credentials or window.credentials
        if (options, credentials) != (window.options, window.credentials):
            saved = structs.replace(await saved_state.save(actions, []), options=options)
            await window.restart(options, credentials)
            await saved_state.restore(actions, saved, box)
        actions.start_afresh()
        return await actions.report(None, settle=True)
