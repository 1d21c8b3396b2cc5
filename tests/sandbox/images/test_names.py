import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.boxes.images.names import matches, normalize, split_name
from sandbox.boxes.providers.base import chosen_image
from schemas.errors import InvalidParams, NotPermitted

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("debian", "debian:latest"),
        ("docker.io/library/debian:12", "debian:12"),
        ("index.docker.io/team/task", "team/task:latest"),
        ("swebench/sweb.eval.x86_64.a_1776_b-1", "swebench/sweb.eval.x86_64.a_1776_b-1:latest"),
        ("localhost:5000/task", "localhost:5000/task:latest"),
        (f"ghcr.io/a/b:7@{DIGEST}", f"ghcr.io/a/b@{DIGEST}"),
        ("docker.io/other.example/task", "docker.io/other.example/task:latest"),
    ],
)
def test_a_name_has_one_spelling(name, expected):
    assert normalize(name) == expected


@pytest.mark.parametrize("name", ["", "Debian", "-x", "a b", "../x", "oci:/etc", "a//b", "a:b:c"])
def test_what_is_no_name_is_refused(name):
    with pytest.raises(InvalidParams):
        normalize(name)
    assert not matches(name, ["*"])


@given(st.lists(st.sampled_from(["a", "/", ".", ":", "1", "library/", "docker.io/"]), max_size=9))
def test_spelling_a_name_anew_changes_neither_it_nor_its_registry(parts):
    try:
        name = normalize("".join(parts))
    except InvalidParams:
        return
    assert normalize(name) == name
    assert split_name(name)[0] == split_name("".join(parts))[0]


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("python", "docker.io/library/python:latest", "python:3"),
        ("python:3.*", "python:3.13-slim", "python:2.7"),
        ("python*", "python:3", "python.example/task"),
        ("*", "team/task:1", "registry.example/task"),
        ("docker.io/library/*", "debian", "team/task"),
        ("ghcr.io/team/*", f"ghcr.io/team/a/b@{DIGEST}", "ghcr.io/team-b/a"),
        ("*.example.com/*", "eu.example.com/a", "other.example/eu.example.com/a"),
    ],
)
def test_patterns_hold_for_every_provider(pattern, allowed, refused):
    assert chosen_image(allowed, "default", [pattern], "docker") == allowed
    with pytest.raises(NotPermitted):
        chosen_image(refused, "default", [pattern], "docker")
