"""The embedder and the reranker, run with ONNX Runtime or called through an API."""
