"""The arithmetic of what a lingering session keeps."""

from hypothesis import given
from hypothesis import strategies as st

from gateway.transport.replay import ReplayBuffer, cost

CAPACITY = 2000


def test_it_fills_at_three_quarters_and_keeps_a_quarter_of_confirmed_frames():
    buffer = ReplayBuffer(CAPACITY)
    while not buffer.is_full:
        buffer.append(bytes(36))  # costs 100
    assert buffer.end == 15
    buffer.confirm(15)
    assert not buffer.is_full
    assert [n for n in range(20) if buffer.can_resume_from(n)] == [10, 11, 12, 13, 14, 15]


@given(st.lists(st.binary(max_size=900) | st.floats(0, 1), min_size=20))
def test_no_unconfirmed_frame_is_lost_and_memory_is_bounded(steps):
    """A step is a frame to send, or how far among the kept frames the client says that it is."""
    buffer, sent, confirmed = ReplayBuffer(CAPACITY), [], 0
    kept = [0]
    for step in steps:
        if isinstance(step, float):
            buffer.confirm(confirmed := kept[round(step * (len(kept) - 1))])
        elif not buffer.is_full:
            buffer.append(step)
            sent.append(step)
        kept = [n for n in range(len(sent) + 2) if buffer.can_resume_from(n)]
        assert confirmed in kept and kept[-1] == buffer.end == len(sent)
        assert [buffer[n] for n in kept[:-1]] == sent[kept[0] :]
        assert buffer.is_full == (sum(map(cost, sent[confirmed:])) >= CAPACITY * 3 / 4)
        assert sum(map(cost, sent[kept[0] : -1])) < CAPACITY
