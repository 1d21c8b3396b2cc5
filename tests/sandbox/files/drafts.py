"""Finding the unfinished files that have no name, and so show in no listing."""

import os
from contextlib import suppress
from pathlib import Path


def drafts_of(pid):
    found = []
    with suppress(FileNotFoundError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if os.path.basename(os.readlink(descriptor)).startswith(("#", ".towline-")):
                    found.append(descriptor)
    return found


def drafts_in_boxes(gateway):
    return [draft for process in gateway.boxed("python3") for draft in drafts_of(process.pid)]
