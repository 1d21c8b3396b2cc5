"""Boxes' files on disk: where they are kept, and how `disk_mb` is enforced."""
