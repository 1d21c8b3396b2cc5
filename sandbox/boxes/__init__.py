"""Where processes run: one private place for each session."""
