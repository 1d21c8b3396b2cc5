"""The plugin API: what a plugin or a built-in tool imports. See docs/plugins.md."""

from sandbox.boxes.box import Box, Completed, Process
from sandbox.boxes.bundle import LOADER_ARGV, bundle, loader, python_command
from sandbox.boxes.environment import DEFAULT_ENV
from sandbox.boxes.errors import BoxError, BoxLost
from sandbox.boxes.limits import LimitName
from sandbox.boxes.link import AsyncFunction, Channel, Link
from sandbox.boxes.linux.host_limits import HostLimits
from sandbox.boxes.linux.jail import HostFacts, Jail
from sandbox.boxes.linux.launcher import Launcher
from sandbox.boxes.linux.local_process import find_program
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.concurrency.background import Background
from sandbox.context import Connection, Emit, report_progress
from sandbox.owner import Owner
from sandbox.server.backends.base import Backend
from sandbox.server.backends.tools import register_api_tool
from sandbox.server.core.decorators import tool
from sandbox.server.core.definitions import NOT_FOR_MODELS
from schemas.config import Count, Mount, Seconds, Section, Timeout
from schemas.content import Image
from schemas.errors import InvalidParams, NotPermitted, OverLimit, TimedOut, ToolError, Unavailable

__all__ = [
    "DEFAULT_ENV",
    "LOADER_ARGV",
    "NOT_FOR_MODELS",
    "AsyncFunction",
    "Backend",
    "Background",
    "Box",
    "BoxError",
    "BoxLost",
    "Channel",
    "Completed",
    "Connection",
    "Count",
    "Emit",
    "HostFacts",
    "HostLimits",
    "Image",
    "InvalidParams",
    "Jail",
    "Launcher",
    "LimitName",
    "Link",
    "Mount",
    "NotPermitted",
    "OverLimit",
    "Owner",
    "Process",
    "ResourceGroup",
    "Seconds",
    "Section",
    "TimedOut",
    "Timeout",
    "ToolError",
    "Unavailable",
    "bundle",
    "find_program",
    "loader",
    "python_command",
    "register_api_tool",
    "report_progress",
    "tool",
]
