"""The `browser:*` tools, in groups that BrowserBackend inherits."""
