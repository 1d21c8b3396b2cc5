"""The built-in backends. They use the same API as any plugin."""
