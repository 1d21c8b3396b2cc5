"""A box's outgoing connections: through its proxy, or captured from programs that ignore it."""
