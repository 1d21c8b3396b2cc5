"""SSH: logging in to another machine, and running a program there that ends with the link."""

from sandbox.net.ssh.login import ChannelStream, SshTarget, connect, load_library
from sandbox.net.ssh.watchdog import Watchdog, open_watchdog, query

__all__ = [
    "ChannelStream",
    "SshTarget",
    "Watchdog",
    "connect",
    "load_library",
    "open_watchdog",
    "query",
]
