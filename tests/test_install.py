"""Installed outside the checkout, the server and each client have all that they need."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from packaging.requirements import Requirement

import gateway as server
from tests.gateway.console.node import TYPESCRIPT, WS
from tests.harness import ROOT, run_gateway, towline_environment
from tests.rigs import needs, npm, pythons, rootfs
from tests.rigs.rootfs import run
from tests.test_docs import blocks, replay

pytestmark = pytest.mark.timeout(400)
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}, "code": {}}}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a git repository with one commit."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in ("init",), ("add", "."), ("commit", "-m", "copy"):
        run(*git, *step)
    return copy


def requirement_for(source, repository, subdirectory, directory):
    if source == "git":
        return f"git+{repository.as_uri()}" + (subdirectory and f"#subdirectory={subdirectory}")
    # `build` makes an sdist, and the wheel from that.
    run(sys.executable, "-m", "build", "--outdir", directory, repository / subdirectory)
    return next(directory.glob("*.whl"))


def make_venv(python, folder, *arguments):
    """Install into a new environment, and return its site-packages."""
    run(python, "-m", "venv", "--without-pip", "--clear", folder)
    run(python, "-m", "pip", "--python", folder / "bin/python", "install", *arguments)
    return next(folder.glob("lib/*/site-packages"))


def newest_python():
    """The newest Python, and a folder with the server's dependencies for it, all from wheels."""
    python, constraints = pythons.install(pythons.NEWEST) / "bin/python3", ROOT / "constraints.txt"

    def build(link):
        options = ["--no-compile", "--only-binary=:all:", "--constraint", constraints]
        link.symlink_to(make_venv(python, link.with_suffix(".venv"), *options, *DEPENDENCIES))

    recipe = pythons.NEWEST, DEPENDENCIES, constraints.read_text()
    return python, rootfs.cached("dependencies", recipe, build).resolve()


@pytest.mark.parametrize(
    ("source", "version"),
    [pytest.param("git", "ours", marks=pytest.mark.slow), ("wheel", "newest")],
)
def test_the_server(tmp_path, repository, source, version):
    ours = sys.executable, sysconfig.get_path("purelib")
    python, dependencies = newest_python() if version == "newest" else ours
    requirement = requirement_for(source, repository, "", tmp_path)
    packages = make_venv(python, tmp_path / "venv", "--no-deps", requirement)
    shipped = run("git", "-C", repository, "ls-files", "gateway", "sandbox", "schemas").splitlines()
    assert shipped and [name for name in shipped if not (packages / name).exists()] == []
    # The dependencies are borrowed, to save minutes. Our editable install doesn't come along.
    (packages / "borrowed.pth").write_text(str(dependencies))

    command, env = [tmp_path / "venv/bin/towline"], {"PYTHONPATH": None}
    with run_gateway(
        tmp_path / "elsewhere", None, command=command, env=env, ready=False
    ) as gateway:
        with gateway.connect() as client:
            assert client.sh("echo hi") == "hi\n"
            assert client.call("code:run", code="6 * 7", language="javascript")["value"] == "42"
        assert gateway.get("/")[0] == 200
        if version == "newest":
            with gateway.connect() as client:  # it has no build for this Python
                assert "onnxruntime" in client.error("rag:search", query="x").message
            for page in "shell", "files", "code", "browser", "desktop":
                with gateway.connect() as client:
                    replay(ROOT / f"docs/{page}.md", client)
    found = subprocess.check_output(
        [tmp_path / "venv/bin/python", "-c", "import gateway; print(gateway.__file__)"], cwd="/"
    )
    assert found.decode().startswith(str(packages))


@pytest.mark.parametrize(
    ("system", "machine", "kernel", "python", "left_out"),
    [
        ("linux", "x86_64", "#1 SMP", "3.14", set()),
        ("linux", "aarch64", "#1 SMP", "3.15", {"onnxruntime"}),
        ("darwin", "arm64", "Darwin Kernel Version 23.0.0", "3.11", set()),
        ("darwin", "arm64", "Darwin Kernel Version 22.6.0", "3.11", {"onnxruntime"}),
        (
            "darwin",
            "x86_64",
            "Darwin Kernel Version 24.6.0",
            "3.13",
            {"onnxruntime", "lancedb"},
        ),
    ],
)
def test_only_what_has_no_wheel_is_left_out(system, machine, kernel, python, left_out):
    host = {"sys_platform": system, "platform_machine": machine}
    host |= {"platform_version": kernel, "python_version": python}
    requirements = map(Requirement, DEPENDENCIES)
    wanted = {each.name for each in requirements if not each.marker or each.marker.evaluate(host)}
    assert {"onnxruntime", "lancedb", "html-to-markdown", "cryptography"} - wanted == left_out


APPLICATION = """
import asyncio, sys
import gateway, schemas, towline
from relay import Relay

assert gateway.OURS and schemas.OURS and sys.version_info[:2] == (3, 10)

async def main(port):
    with Relay(port) as relay:
        async with towline.connect(relay.url, linger=60) as session:
            command = "yes | head -c 9000000"
            async with session.stream("bash:run", command=command) as call:
                while call.backlog_bytes <= towline.calls.PAUSE_BYTES:
                    await asyncio.sleep(0.05)
                relay.cut()
                while relay.connections < 2:  # it resumes even while nobody reads
                    await asyncio.sleep(0.05)
                assert sum([len(event.data) async for event in call]) == 9_000_000
            try:
                await session.call("nope")
            except towline.UnknownTool as error:
                print(error.code)
    try:
        towline.connect_sync(token="wrong")
    except towline.Refused as refusal:
        print(refusal.status)

asyncio.run(main(int(sys.argv[1])))
"""


@pytest.mark.parametrize(("source", "versions"), [("wheel", "newest"), ("git", "oldest")])
def test_the_python_client(gateway, tmp_path, repository, source, versions):
    project = tomllib.loads((ROOT / "clients/python/pyproject.toml").read_text())["project"]
    oldest = [each.replace(">=", "==") for each in project["dependencies"]]
    packages = make_venv(
        pythons.install(pythons.OLDEST_CLIENT) / "bin/python3",
        tmp_path / "venv",
        requirement_for(source, repository, "clients/python", tmp_path),
        *(oldest if versions == "oldest" else []),
    )
    installed = {path.name for path in packages.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"towline", "msgspec", "websockets"}
    assert (packages / f"towline_client-{server.__version__}.dist-info").exists()
    assert sum(path.stat().st_size for path in packages.rglob("*")) < 20_000_000

    app = tmp_path / "app"
    (app / "gateway").mkdir(parents=True)
    for name in "schemas.py", "gateway/__init__.py":
        (app / name).write_text("OURS = True")
    shutil.copy(ROOT / "tests/gateway/relay.py", app)
    python = tmp_path / "venv/bin/python"
    env = towline_environment(app, {"PYTHONPATH": None, "TOWLINE_URL": gateway.url})

    def output(*command):
        return subprocess.run(command, cwd=app, env=env, stdout=subprocess.PIPE, text=True)

    assert output(python, "-c", APPLICATION, str(gateway.port)).stdout == "-32601\n401\n"
    for page in "docs/clients.md", "clients/python/README.md":
        for example in blocks(ROOT / page, "python"):
            assert output(python, "-c", example).returncode == 0, example

    if versions == "newest":
        (app / "typed.py").write_text("import towline\ntowline.connect_sync(linger='long')")
        checked = output(sys.executable, "-m", "mypy", "--python-executable", python, "typed.py")
        assert re.match(r'typed.py:2: .*"linger".*\nFound 1 error', checked.stdout), checked.stdout


def test_the_javascript_client(gateway, tmp_path, repository):
    def output(*command):
        env = towline_environment(tmp_path)
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "package.json").write_text(json.dumps({"type": "module"}))
    output(needs.program("npm", "npm"), "pack", repository / "clients/javascript")
    output("npm", "install", "--no-audit", f"./towline-client-{server.__version__}.tgz", WS)
    [example] = blocks(ROOT / "clients/javascript/README.md", "js")
    (tmp_path / "main.js").write_text(example.replace(":8765", f":{gateway.port}"))
    assert output("node", "main.js") == "hello\n\n"

    usage = (ROOT / "tests/gateway/console/usage.ts").read_text()
    (tmp_path / "usage.ts").write_text(usage.replace("./towline.js", "towline-client"))
    tsc = npm.install(TYPESCRIPT) / "node_modules/.bin/tsc"
    output(tsc, "--noEmit", "--strict", "--target", "es2022", "--module", "nodenext", "usage.ts")
