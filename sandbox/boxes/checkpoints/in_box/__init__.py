"""Code that reads and writes trees of files. It runs in boxes, and in the store's own process."""
