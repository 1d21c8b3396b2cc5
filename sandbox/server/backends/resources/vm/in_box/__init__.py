"""The attendant: a program beside the X server that does what VNC can't.

It starts the desktop, launches programs and makes room in the keyboard map. The gateway sends it
over the wire, and it runs on Python 3.8 or later with the standard library alone.
"""
