"""The program inside each box, which runs the functions that the gateway calls there.

The gateway sends `main` and what it imports at the box's start, and any other module with the first
call that needs it. The rules of `sandbox.in_box` hold here too.
"""
