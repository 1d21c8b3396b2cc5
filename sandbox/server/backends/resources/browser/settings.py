"""The operator's settings for the browser, and the options of `session:open`."""

from typing import Annotated, Literal

from msgspec import Meta

from sandbox.content.text import RESULT_CHARS, ResultChars
from sandbox.server.backends import Count, Section, Timeout


class BrowserSettings(Section, frozen=True):
    executable: str | None = None
    confinement: Literal["auto", "bubblewrap", "chromium", "none"] = "auto"
    #: Whom Chromium runs as when the gateway is root.
    user: str = "nobody"
    #: How many never-used browsers are kept ready for new sessions.
    spare_contexts: Annotated[int, Meta(ge=0, le=64)] = 2
    default_timeout: Timeout = 30
    #: How long an action waits for its element to appear and be usable.
    element_timeout: Timeout = 5
    result_chars: ResultChars = RESULT_CHARS
    max_tabs: Count = 20
    #: A page whose scripts hold more crashes.
    max_heap_mb: Annotated[int, Meta(ge=64)] = 2048
    #: The limit is on every file that Chromium writes, and its shared memory is files too.
    max_download_mb: Annotated[int, Meta(ge=128)] = 512


class Viewport(Section, frozen=True):
    width: Annotated[int, Meta(ge=100, le=3840)] = 1280
    height: Annotated[int, Meta(ge=100, le=2160)] = 720


class Geolocation(Section, frozen=True):
    latitude: Annotated[float, Meta(ge=-90, le=90)]
    longitude: Annotated[float, Meta(ge=-180, le=180)]


Locale = Annotated[str, Meta(pattern=r"^[A-Za-z]{2,3}(-[A-Za-z0-9]{2,8}){0,3}$")]
TimeZone = Annotated[str, Meta(pattern=r"^[\w+/-]{1,64}$")]
#: Empty for Chromium's own.
UserAgent = Annotated[str, Meta(pattern=r"^[ -~]{0,1000}$")]
Permissions = tuple[Literal["notifications", "camera", "microphone", "midi"], ...]


class BrowserOptions(Section, frozen=True):
    """Checkpoints keep these, so none may be a secret."""

    viewport: Viewport = Viewport()
    locale: Locale = "en-US"
    timezone: TimeZone = "UTC"
    user_agent: UserAgent = ""
    #: What every page may use without asking, besides the clipboard.
    permissions: Permissions = ()
    #: Where pages are told that they are. Without it, they may not ask.
    geolocation: Geolocation | None = None
    ignore_https_errors: bool = False


class HttpCredentials(Section, frozen=True):
    # No other site is given them.
    origin: Annotated[str, Meta(pattern=r"^https?://[\w.:\[\]-]+/?$")]
    username: Annotated[str, Meta(max_length=1000)]
    password: Annotated[str, Meta(max_length=10_000)]
