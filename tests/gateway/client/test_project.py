"""`--project DIR`, and writable mounts whose files are another user's."""

import json
import os
import subprocess

import pytest

from tests.harness import run_gateway, towline, towline_command, towline_environment
from tests.rigs import images, needs
from tests.sandbox.images.hosts import ORDINARY, open_host
from tests.sandbox.limits.hosts import ORDINARY_USER

CONFIG = {"resources": {"bash": {}, "file": {}, "code": {}}}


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


#: Prints the ways of making a privileged program in the current folder that were not refused.
SET_ID = """
import ctypes, os, struct
def capabilities():  # in a namespace of its own, any user may set them
    uid = os.getuid()
    if uid and ctypes.CDLL(None).unshare(0x10000000) == 0:
        with open("/proc/self/uid_map", "w") as map: map.write(f"0 {uid} 1")
    os.setxattr("a.txt", "security.capability", struct.pack("<5I", 0x2000001, 128, 0, 0, 0))
ways = {
    "chmod": lambda: os.chmod("a.txt", 0o4755),
    "set-gid": lambda: os.chmod("a.txt", 0o2755),
    "fchmod": lambda: os.fchmod(os.open("a.txt", os.O_RDONLY), 0o4755),
    "fchmodat": lambda: os.chmod("a.txt", 0o4755, dir_fd=os.open(".", os.O_RDONLY)),
    "link": lambda: (os.symlink(os.path.abspath("a.txt"), "/tmp/l"), os.chmod("/tmp/l", 0o4755)),
    "open": lambda: os.open("b", os.O_CREAT, 0o4755),
    "tmpfile": lambda: os.open(".", os.O_TMPFILE | os.O_RDWR, 0o4755),
    "mknod": lambda: os.mknod("c", 0o104755),
    "capabilities": capabilities,
}
os.chmod("a.txt", 0o755)
for name, way in ways.items():
    try: way(); print(name)
    except OSError: pass
"""


@pytest.mark.parametrize("query", ["", "image=busybox"], ids=["default", "image"])
def test_a_box_leaves_no_privileged_program_on_the_host(tmp_path, project, query):
    needs.root("map the ids of a mount")
    (tmp_path / "g").mkdir()
    (tmp_path / "root.tar").write_bytes(images.busybox_layer())
    towline(tmp_path / "g", "image", "import", tmp_path / "root.tar", "busybox").check_returncode()
    serving = run_gateway(tmp_path / "g", CONFIG, arguments=["--project", project])
    with serving as gateway, gateway.connect(query) as client:
        result = client.call("code:run", code=SET_ID)
        assert (result["stdout"], result.get("error")) == ("", None)
    assert [(path.name, path.stat().st_mode, os.listxattr(path)) for path in project.iterdir()] == [
        ("a.txt", 0o100755, [])
    ]


def test_a_private_gateway_for_mcp_works_in_the_folder(tmp_path, project):
    call = {"name": "file_write", "arguments": {"path": "b.txt", "content": "b"}}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test"}}
    hello["clientInfo"]["version"] = "1"
    with subprocess.Popen(
        [*towline_command(), "mcp", "--project", "."],
        cwd=project,
        env=towline_environment(tmp_path),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        for id, (method, params) in enumerate([("initialize", hello), ("tools/call", call)]):
            request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            answer = json.loads(server.stdout.readline())
    assert not answer["result"].get("isError"), answer
    assert (project / "b.txt").read_text() == "b"


def test_an_ordinary_users_boxes_work_in_the_folder_with_or_without_an_image():
    needs.root("run a gateway as another user")
    with open_host(ORDINARY) as host:
        host.add("busybox", images.busybox_layer())
        (folder := host.directory / "project").mkdir()
        os.chown(folder, ORDINARY_USER, ORDINARY_USER)
        with run_gateway(
            host.directory, host.config, command=host.command, arguments=["--project", folder]
        ) as gateway:
            for name, query in ("default", ""), ("image", "image=busybox"):
                with gateway.connect(query) as client:
                    assert client.bash(f"touch {name} && chmod u+s {name}")["exit_code"]
                made = (folder / name).stat()
                assert (made.st_uid, made.st_mode) == (ORDINARY_USER, 0o100644)
