"""A session's tools, served over the Model Context Protocol."""
