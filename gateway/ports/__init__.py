"""Reaching a box's servers from outside: previews over HTTP, and forwarded TCP ports."""
