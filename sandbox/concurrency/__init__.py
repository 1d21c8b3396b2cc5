"""Small tools for tasks: background work, waiting for a change, and warm-up."""
