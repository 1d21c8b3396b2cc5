"""What runs in the namespaces of a local box as it starts, with all rights over them."""
