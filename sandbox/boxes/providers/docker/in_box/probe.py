"""Prints an `image_plan.Findings`. Only inside the image is it known what a user's name means."""

import json
import os
import sys

if __name__ == "__main__":
    root = os.statvfs("/")
    findings = {
        "uid": os.getuid(),
        "gid": os.getgid(),
        "missing": [path for path in sys.argv[1:] if not os.path.lexists(path)],
        "can_make": all(os.access(path, os.W_OK) for path in ("/", "/home")),
        "can_use_tmp": os.access("/tmp", os.W_OK),
        "disk_bytes": root.f_blocks * root.f_frsize,
    }
    print(json.dumps(findings))
