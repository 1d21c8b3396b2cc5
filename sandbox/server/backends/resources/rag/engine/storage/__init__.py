"""Collections in LanceDB: their format, their owners, and reading and writing them."""
