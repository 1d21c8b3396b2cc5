"""`--project DIR`, and writable mounts whose files are another user's."""

import os

import pytest

from tests.harness import run_gateway, towline
from tests.rigs import needs

CONFIG = {"resources": {"bash": {}, "file": {}}}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    folder.mkdir(0o700)
    (folder / "a.txt").write_text("old\n")
    return folder


@pytest.mark.parametrize("owner", [None, (4321, 1234)], ids=["the gateway's", "another user's"])
def test_the_agent_works_in_the_folder_as_its_owner(tmp_path, project, owner):
    if owner:
        needs.root("make a file that is not the box user's")
        for path in project, project / "a.txt":
            os.chown(path, *owner)
    serving = run_gateway(tmp_path / "g", CONFIG, arguments=["--project", project])
    with serving as gateway, gateway.connect() as client:
        printed = client.sh("pwd; touch b.txt; git init -q; git status -s a.txt")
        assert printed == f"{project}\n?? a.txt\n"
        client.call("file:edit", path="a.txt", old="old", new="new")
        client.call("file:write", path="src/c.txt", content="c")
    assert (project / "a.txt").read_text() == "new\n"
    for name in "a.txt", "b.txt", "src", "src/c.txt", ".git":
        status = (project / name).stat()
        assert (status.st_uid, status.st_gid) == (owner or (os.getuid(), os.getgid()))


def test_a_project_must_be_a_folder(tmp_path, project):
    done = towline(tmp_path, "serve", "--project", project / "a.txt")
    assert done.returncode == 2
    assert "must be a folder" in done.stderr


def test_a_file_of_roots_in_a_writable_mount_is_named_as_such(tmp_path, project):
    needs.root("make a file that is not the box user's")
    project.chmod(0o777)
    config = CONFIG | {"box": {"mounts": [{"source": str(project), "writable": True}]}}
    with run_gateway(tmp_path / "g", config) as gateway, gateway.connect() as client:
        refusal = client.error("file:edit", path=f"{project}/a.txt", old="old", new="new")
        assert "belongs to another user" in refusal.message
    assert (
        f"{project}/a.txt is in a writable mount, but belongs"
        in towline(tmp_path / "g", "doctor").stdout
    )
