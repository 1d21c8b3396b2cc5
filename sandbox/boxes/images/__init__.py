"""OCI images for bubblewrap boxes: their names, their store, and the ways into it."""
