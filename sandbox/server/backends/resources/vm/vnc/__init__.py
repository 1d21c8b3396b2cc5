"""A client of the RFB protocol (RFC 6143), for a server that may be hostile."""
