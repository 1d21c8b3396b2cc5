"""How frames travel: the listener, WebSockets, and surviving or noticing a lost connection."""
