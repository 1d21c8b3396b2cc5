"""What `rag:index` runs inside the box."""
