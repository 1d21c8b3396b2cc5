"""Secrets that never enter a box: it holds placeholders, which become values on the way out."""
