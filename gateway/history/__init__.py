"""What sessions have done: their recent calls in memory, and recordings on disk."""
