"""Retrieval: documents are indexed in LanceDB and searched by meaning and by keyword."""

from .backend import RagBackend

__all__ = ["RagBackend"]
