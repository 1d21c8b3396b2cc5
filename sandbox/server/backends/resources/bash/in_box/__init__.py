"""What the `bash:*` tools run inside the box.

`main_shell`, `lock` and `transcript` serve `code:*` too.
"""
