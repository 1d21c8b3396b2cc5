"""What a rig needs of the machine. A lack skips the test, except in CI, where it fails."""

import os
import shutil

import pytest


def lacking(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name, package):
    """The full path of a program, which may be outside an ordinary user's PATH."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return path or lacking(f"{name} is missing: install the Debian package {package}")


def root(purpose):
    if os.geteuid() != 0:
        lacking(f"only root can {purpose}")
