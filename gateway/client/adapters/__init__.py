"""Adapters for other people's interfaces. One that imports a package has an extra to install it."""
