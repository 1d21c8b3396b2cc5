"""Failing a test whose gateway logged a traceback that the test didn't expect.

A test, or a module in its `pytestmark`, allows those that match a regular expression:

    @pytest.mark.expect_traceback("ValueError: no such city")
"""

import re
import time
from contextlib import suppress
from pathlib import Path

#: The sample plugin's `Broken` backend fails to warm up in every gateway that loads it.
_ALWAYS_EXPECTED = "OSError: no such device as"
#: A record of the gateway's log starts with its time, in either format.
_RECORD_START = re.compile(r'^(?=\d{4}-\d\d-\d\dT|\{"time")', re.MULTILINE)
#: How long a test's sessions get to finish their cleanup. Some stay open on purpose.
_CLEANUP_SECONDS = 1

#: The patterns that the current test allows.
expected = []
#: The logs of the gateways that are running.
watched = []


class WatchedLog:
    """A gateway's log, of which each part is checked once."""

    def __init__(self, path, pid):
        self._pid = pid
        self._file = path.open(errors="replace")
        watched.append(self)

    def close(self):
        watched.remove(self)
        self._file.close()

    def check(self, *, wait_for_cleanup=False):
        """Fail on an unexpected traceback among what was logged since the last check."""
        text = ""
        deadline = time.monotonic() + _CLEANUP_SECONDS * wait_for_cleanup
        while True:
            busy = _is_running(self._pid)  # a thread writes the log, a little later
            text += self._file.read()
            if not (busy or _has_open_sessions(text)) or time.monotonic() >= deadline:
                break
            time.sleep(0.005)
        unexpected = [
            record
            for record in _RECORD_START.split(text)
            if "Traceback (most recent call last)" in record
            and not any(re.search(pattern, record) for pattern in (_ALWAYS_EXPECTED, *expected))
        ]
        if unexpected:
            raise AssertionError(
                f"The gateway logged {len(unexpected)} unexpected traceback(s). If that is meant, "
                f"add @pytest.mark.expect_traceback(PATTERN).\n{''.join(unexpected)[:20_000]}"
            )


def _has_open_sessions(text):
    """Whether a session that opened in this part of the log is yet to close."""
    count = 0
    for event in re.findall("Session (opened|closed)", text):
        count = count + 1 if event == "opened" else max(0, count - 1)
    return count > 0


def _is_running(pid):
    """Whether any thread of a process is on a CPU, or waits for one."""
    with suppress(OSError):
        return any(") R " in stat.read_text() for stat in Path(f"/proc/{pid}").glob("task/*/stat"))
    return False
