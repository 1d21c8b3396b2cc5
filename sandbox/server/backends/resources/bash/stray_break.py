"""Keeping a `break` that is in no loop from ending its command.

A persistent bash evaluates each command inside a loop of ours, which such a `break` would leave.
Only a function hides the loops around it. As it also makes `declare` local, no other command gets
one, and nor does a command whose meaning that might change.
"""

import re
import shlex

_LOOP_WORDS = re.compile(
    r"\b(?P<opening>for|while|until|select)\b"
    r"|(?:^|[;&|{)]|\b(?:then|else|do)\b)[ \t]*"
    r"(?:(?P<closing>done)\b|(?:break|continue)"
    r"(?:[ \t]+(?P<levels>[0-9]{1,9}))?(?=[ \t]*(?:[;&|]|$)))",
    re.MULTILINE,
)
_DIFFERS_IN_A_FUNCTION = re.compile(
    r"\b(?:declare|typeset|local|source|eval|set|shift|return|trap)\b"
    r"|(?:^|[\s;&|({])\.\s|\$\{?[0-9@*#]"
)


def without_our_loop(command: str) -> str:
    """The command itself, or if it has a stray `break` or `continue`, a function that runs it."""
    may_break = "break" in command or "continue" in command
    if may_break and _has_stray_break(command) and not _DIFFERS_IN_A_FUNCTION.search(command):
        body = f"builtin unset -f __towline_run; builtin eval -- {shlex.quote(command)}"
        return f"__towline_run() {{ {body}; }}; __towline_run"
    return command


def _has_stray_break(command: str) -> bool:
    """This errs towards no: in a script of another language, loops open and never close."""
    depth = 0
    for word in _LOOP_WORDS.finditer(command):
        if word["opening"]:
            depth += 1
        elif word["closing"]:
            depth -= 1
        elif int(word["levels"] or 1) > depth:
            return True
    return False
