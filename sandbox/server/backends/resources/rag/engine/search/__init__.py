"""Searching: candidates are found, ranked and joined into passages."""
