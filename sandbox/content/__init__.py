"""Text, images and documents, made fit for a result."""
