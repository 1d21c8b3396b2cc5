"""`towline workspace list|delete`."""

from gateway.cli import stored

add_arguments = stored.add_arguments
run = stored.list_or_delete("workspace", "name", {"NAME": "name", "HELD BY": "session"})
