"""The state of a desktop's keyboard and mouse, and the VNC events that change it."""
