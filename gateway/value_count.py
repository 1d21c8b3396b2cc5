"""Counting the values in JSON without building them: `{},` is 3 bytes to send and 72 to hold."""

_CHUNK_BYTES = 64 * 1024


def count_values(text: bytes, limit: int) -> int:
    """Count the values of a JSON text, stopping soon after `limit`.

    An empty list or object counts twice, and an object's keys don't count. If the text is no JSON,
    the count still covers all that a parser would build before it found the mistake.
    """
    values, quotes, in_string, carried = 1, 0, False, b""
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk, carried = carried + text[start : start + _CHUNK_BYTES], b""
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            carried = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        structure = b"".join(pieces[in_string::2])
        values += structure.count(b",") + structure.count(b"[") + structure.count(b"{")
        quotes += len(pieces) - 1
        in_string = quotes % 2 == 1
        # In JSON a value has at most four quotes, with its key's. More can only be a mistake.
        if values > limit or quotes > 4 * (values + 1):
            break
    return values
