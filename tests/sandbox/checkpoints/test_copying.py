"""The copier's reading of a tree that changes under it. It has rights over all boxes' files."""

import os

import pytest

from sandbox.boxes.checkpoints.in_box.changes import Scan, compare
from sandbox.boxes.checkpoints.in_box.cursor import Cursor
from sandbox.boxes.checkpoints.in_box.steps import TreeReader
from sandbox.in_box import ToolError


@pytest.fixture
def changes(tmp_path):
    """What a scan of `box` has found. `outside` has the same names."""
    for tree in "box", "outside":
        (tmp_path / tree / "a/b").mkdir(parents=True)
        (tmp_path / tree / "a/b/file").write_text(tree)
    return compare(Scan(), Scan().add(str(tmp_path / "box")))


@pytest.mark.parametrize("swapped", ["a", "a/b", "a/b/file"])
@pytest.mark.parametrize("after_steps", range(5))
def test_a_link_that_is_swapped_in_is_never_followed(tmp_path, changes, swapped, after_steps):
    steps = []
    try:
        with Cursor(str(tmp_path / "box")) as cursor:
            reading = TreeReader(cursor).read(changes)
            steps += (next(reading) for _ in range(after_steps))
            (tmp_path / "box" / swapped).rename(tmp_path / "box/moved")
            (tmp_path / "box" / swapped).symlink_to(tmp_path / "outside" / swapped)
            steps += reading
    except (NotADirectoryError, ToolError):
        pass
    assert {step[2] for step in steps if step[0] == "data"} <= {b"box"}


def test_a_directory_that_is_moved_up_does_not_lead_out_of_the_tree(tmp_path, changes):
    cursor = Cursor(str(tmp_path / "box"))
    cursor.move(("a", "b"))
    os.rename(tmp_path / "box/a/b", tmp_path / "box/b")
    with pytest.raises(ToolError, match="was moved"):
        cursor.close()
