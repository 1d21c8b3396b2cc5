"""Indexing: input is parsed, cut into chunks, embedded and stored."""
