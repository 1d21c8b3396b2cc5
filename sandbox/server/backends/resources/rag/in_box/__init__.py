"""Code that runs inside a box: standard library only."""
