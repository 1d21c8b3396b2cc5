"""How a call arrives: the command line, the server and the clients."""

__version__ = "0.4.0"
