"""Checkpoints and workspaces: capturing the files of boxes, storing them, and starting from them.

A session works through its `Holder`. records.py shows how things lie on disk.
"""

from sandbox.boxes.checkpoints.holder import Holder
from sandbox.boxes.checkpoints.records import Checkpoint
from sandbox.boxes.checkpoints.workspace import Workspace, WorkspaceBusy, WorkspaceInfo

__all__ = ["Checkpoint", "Holder", "Workspace", "WorkspaceBusy", "WorkspaceInfo"]
