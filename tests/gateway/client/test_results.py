"""Results, laid out for models."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.client.results import render

FLAGS = {"timed_out": False, "truncated": False, "limit": None}


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (
            {"stdout": 'a "b"\\\n\tc\n', "stderr": "", "exit_code": 0, **FLAGS},
            'exit_code: 0\n<stdout>\na "b"\\\n\tc\n</stdout>',
        ),
        ({"running": False, "timed_out": True}, "running: false\ntimed_out: true"),
        ({"matches": [], "skipped": []}, "matches: []"),
        (
            {"matches": [{"path": "é.py", "text": 'x = "1"', "ignored": False}]},
            'matches:\n- path: é.py, text: x = "1"',
        ),
        (
            {"matches": [{"before": ["a", "b"], "after": ["c"], "line": 3}, {"line": 9}]},
            "matches:\n- line: 3\n  before:\n  - a\n  - b\n  after:\n  - c\n- line: 9",
        ),
        ({"a": {"b": {"c": {"d": {"e": None, "f": 1}}}}}, 'a: {b: {c: {d: {"e": null, "f": 1}}}}'),
        ({"next": {"offset": 3, "column": 1}}, "next: {offset: 3, column: 1}"),
        ({"results": [[{"id": "a"}, {"id": "b"}], []]}, "results:\n- \n  - id: a\n  - id: b\n- []"),
        ({"value": {"a": None, "b": "1"}, "events": []}, 'value: {"a": null, "b": "1"}'),
        ({"value": None}, '{"value": null}'),
        ({"text": "5", "structured": {"sum": 5}}, "5"),
        ({"text": "Done", "structured": {"ids": [7]}}, 'text: Done\nstructured: {"ids": [7]}'),
        ({"text": "", "structured": {"sum": 5}}, 'text: ""\nstructured: {"sum": 5}'),
        ({}, "{}"),
        ("as\nit is", "as\nit is"),
    ],
)
def test_layout(result, text):
    assert render(result) == (text, [])


def test_a_browsers_result_says_only_what_is_new():
    page = {"url": "u", "title": "T", "tab": 1, "snapshot": None, "truncated": False, "events": []}
    assert render(page | {"status": 200, "changes": "+ a"}).text == "title: T\nchanges: + a"
    arrival = {"type": "navigation", "tab": 1, "url": "u"}
    assert (
        render(page | {"status": 404, "events": [arrival]}).text == "url: u\ntitle: T\nstatus: 404"
    )
    closed = render(page | {"events": [{"type": "tab_closed", "tab": 2}]}).text
    assert closed == "url: u\ntitle: T\ntab: 1\nevents:\n- type: tab_closed, tab: 2"


def test_pictures_are_set_apart():
    shot = {"mime": "image/png", "width": 3, "data": "AAAA"}
    assert render({"screenshot": shot}) == (
        "screenshot: {mime: image/png, width: 3, data: picture 1}",
        [("image/png", "AAAA")],
    )


@given(st.text(min_size=1), st.sampled_from(["content", "value", "other"]))
def test_a_text_is_never_altered(text, name):
    assert render({name: text, "hits": [{name: text}]}).text.count(text) >= 2
