"""Cuts long text into parts."""

_BREAKS = ("\n\n", "\n", ". ", "。", " ")


def end_of_part(text: str, start: int, max_chars: int) -> int:
    """Where a part that begins at `start` should end: at the best break in its second half."""
    limit = start + max_chars
    if limit >= len(text):
        return len(text)
    for mark in _BREAKS:
        if (found := text.rfind(mark, start + max_chars // 2, limit)) >= 0:
            return found + len(mark)
    return limit
