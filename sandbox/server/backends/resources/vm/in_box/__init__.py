"""The helper: code beside the X server that does what VNC can't.

It starts the desktop, launches programs and makes room in the keyboard map.
"""
