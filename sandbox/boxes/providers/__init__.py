"""Each module makes one kind of place, and names its Provider class `PROVIDER`."""
