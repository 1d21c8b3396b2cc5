"""The gateway's HTTP client, for `search`, `visit`, `translate` and embedding APIs."""
