"""The variables that every box starts with, unless its image or `box.env` says otherwise."""

DEFAULT_ENV = {
    "LANG": "C.UTF-8",
    "SHELL": "/bin/bash",
    # Nobody is there to answer: nothing may wait on a pager, an editor or a prompt.
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "EDITOR": "false",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
    # Git commits as this, unless it has been given a `user.email`.
    "EMAIL": "agent@localhost",
    # Output should arrive as it is printed, though it goes to a pipe.
    "PYTHONUNBUFFERED": "1",
    # The system's Python is read-only or the box's own, so pip may install into the home directory.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "NODE_USE_ENV_PROXY": "1",
}

#: A container's user may be root, for whom tar restores owners, but lacks the capability to.
CONTAINER_ENV = {"TAR_OPTIONS": "--no-same-owner"}
