"""JSON-RPC: from a frame to a call, and from its outcome to a frame."""
