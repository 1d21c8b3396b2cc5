"""Accessibility snapshots, and the refs by which actions name their elements."""
