"""Tools, and the sessions that call them."""
