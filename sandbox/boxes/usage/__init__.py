"""What each box uses of memory, CPU and disk."""
