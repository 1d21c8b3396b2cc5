"""`towline checkpoint list|delete`."""

from gateway.cli import stored

add_arguments = stored.add_arguments
run = stored.list_or_delete("checkpoint", "checkpoint", {"ID": "checkpoint", "NAME": "name"})
