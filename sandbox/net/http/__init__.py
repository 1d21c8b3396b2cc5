"""What `search`, `visit` and `translate` share."""
