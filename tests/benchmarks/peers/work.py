"""The rows of the comparison, and what all contestants share."""

from contextlib import contextmanager

from tests.rigs import chromium

ECHO = "`echo hi`"
PYTHON = "`x=1`"
PROCESS = "one isolated process"
FRESH_SHELL = "fresh shell session"
FRESH_PYTHON = "fresh Python session"
COLD_SHELL = "… shell, with no spare box"
COLD_PYTHON = "… Python, with no spare box"
BURST = "opening 1,000 sessions at once"
FROM_IMAGE = "from an image to a first result"
PIP_INSTALL = "`pip install` in an image"
TEST_RUN = "a test run in an image"
FORK = "from a saved 100 MB to a first result"
LARGE_FORK = "… from 1 GB in 100,000 files"
FIRST_CHECKPOINT = "saving 100 MB in 10,000 files"
NEXT_CHECKPOINT = "saving a fork after one change"
ROLLOUTS = "200 rollouts of 20 steps"
ATTACHED_ROLLOUTS = "… with the peer using one open shell"
TREE_SEARCH = "a tree search of 500 steps"
EVALUATION = "an Inspect evaluation, 200 samples"
OUTPUT = "50 MB of output"
FRESH_BROWSER = "fresh browser session"
NAVIGATE = "navigate"
CLICK = "click"
SCREENSHOT = "screenshot"
CALLS = "empty calls, 32 sessions"
PIPELINED_CALLS = "the same, 16 in flight each"

CHECKPOINT_TARGETS = {FORK: 5, LARGE_FORK: 5, FIRST_CHECKPOINT: 3, NEXT_CHECKPOINT: 5}
#: How many times better than the best peer Towline means to be, on default settings.
TARGETS = {
    ECHO: 5,
    PYTHON: 5,
    PROCESS: 4,
    FRESH_SHELL: 20,
    FRESH_PYTHON: 10,
    COLD_SHELL: None,
    COLD_PYTHON: None,
    BURST: 2,
    FROM_IMAGE: 5,
    PIP_INSTALL: 0.91,
    TEST_RUN: 0.91,
    **CHECKPOINT_TARGETS,
    ROLLOUTS: 10,
    ATTACHED_ROLLOUTS: None,
    TREE_SEARCH: 5,
    EVALUATION: 10,
    OUTPUT: 3,
    FRESH_BROWSER: 2,
    NAVIGATE: 2,
    CLICK: 2,
    SCREENSHOT: 2,
    CALLS: 1,
    PIPELINED_CALLS: 2,
}
#: What a burst of sessions gets, once the one spare is taken. For a peer it is the same work.
COLD = {COLD_SHELL: FRESH_SHELL, COLD_PYTHON: FRESH_PYTHON}
#: These are rates, with their units. The others are medians, in milliseconds.
RATES = {CALLS: "/s", PIPELINED_CALLS: "/s"}
RATES |= dict.fromkeys((ROLLOUTS, ATTACHED_ROLLOUTS, TREE_SEARCH), "/min")
#: Seconds between fresh browser sessions, so that one's teardown isn't timed as the next's start.
PAUSE = 0.5
#: Enough that Node and Chromium have warmed up by the median.
BROWSER_CALLS = 200

_ROWS = "".join(f'<li><a href="/{n}">Article {n}</a> and a line about it</li>' for n in range(20))
_PAGE = (
    f'<title>News</title><button id=count onclick="this.textContent++">0</button><ul>{_ROWS}</ul>'
)


@contextmanager
def site():
    with chromium.serve_site() as server:
        yield server.add(_PAGE)
