"""Letting xterm start a shell as a root that has no capabilities, as in most containers.

As root, xterm sets its groups anew, and gives up if it may not. A seccomp filter makes that call
succeed without doing anything, so nobody gains a group or a right.
"""

from __future__ import annotations

import ctypes
import os
import struct

#: For each machine, the kernel's code for it (AUDIT_ARCH_*) and its number for setgroups(2).
_SETGROUPS = {"x86_64": (0xC000003E, 116), "aarch64": (0xC00000B7, 159)}
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _MODE_FILTER = 38, 22, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_AT, _MACHINE_AT = 0, 4
_SKIP_WITH_SUCCESS, _ALLOW = 0x0005_0000, 0x7FFF_0000


def ignore_setgroups_for_root() -> None:
    """Make setgroups(2) a no-op for this process and its children, if root would be refused it."""
    if os.geteuid() != 0 or os.uname().machine not in _SETGROUPS:
        return
    try:
        os.setgroups(os.getgroups())
    except PermissionError:
        _skip_call(*_SETGROUPS[os.uname().machine])


def _skip_call(machine: int, call: int) -> None:
    steps = [  # what to do, how many steps to jump if so and if not, and the operand
        (_LOAD, 0, 0, _MACHINE_AT),
        (_IF_EQUAL, 0, 3, machine),
        (_LOAD, 0, 0, _CALL_AT),
        (_IF_EQUAL, 0, 1, call),
        (_RETURN, 0, 0, _SKIP_WITH_SUCCESS),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # without which a filter takes a capability
    prctl(_PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0)
