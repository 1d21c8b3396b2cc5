import base64

from hypothesis import given
from hypothesis import strategies as st

from sandbox.server.backends.resources.code_executor.side_channel import NoteParser


def note(content):
    return b"\n@value\n" + base64.encodebytes(content) + b".\n"


@given(st.binary(), st.lists(st.binary(max_size=200)), st.integers(1, 99))
def test_notes_are_found_after_any_noise_and_however_they_are_cut(noise, contents, size):
    parser = NoteParser()
    parser.feed(noise + b"\n")
    stream = b"".join(note(content)[:-3] + note(content) for content in contents)
    found = [n for at in range(0, len(stream), size) for n in parser.feed(stream[at : at + size])]
    assert found == [(b"value", content) for content in contents]
