"""The handling of programs' output that runs inside a box, or on both sides."""
