"""Live sessions: their start and end, and the sockets that join or watch them."""
