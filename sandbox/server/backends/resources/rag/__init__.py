"""Retrieval: documents are indexed in LanceDB and searched by meaning and by keyword."""

from sandbox.server.backends.resources.rag.backend import RagBackend

__all__ = ["RagBackend"]
