"""What cells have of a notebook: magics and rich output. Each part is loaded at its first use."""
