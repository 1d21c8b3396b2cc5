"""Programs that run inside a box. They are sent over the wire, never imported."""
