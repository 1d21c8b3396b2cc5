"""What a call does: tools, sessions and boxes. Nothing here knows of WebSockets."""
