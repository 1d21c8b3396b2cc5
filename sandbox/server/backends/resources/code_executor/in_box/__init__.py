"""The parts of `code:*` that run in the box: a supervisor service, and a runner per language."""
