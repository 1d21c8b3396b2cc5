"""The `vm:*` tools that send input, as mixins of the backend."""
