"""The manual's examples run, its links lead somewhere, and its generated pages are current.

test_guides.py follows the README, the tutorial and the guides.
"""

import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from gateway import client as towline
from sandbox.config import load_config
from sandbox.server.core.runtime import Runtime
from schemas.config import Config
from scripts.generate import generated_files
from tests.harness import ROOT, TIMEOUT, TOKEN, run_gateway

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/plugins.md"
#: The reference pages that open with a Python example, and that no other test file runs.
PYTHON_PAGES = [
    *("boxes", "browser", "code", "documents", "files"),
    *("history", "jobs", "network", "previews", "rag", "sessions"),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def configs(page):
    documents = [json.loads(block) for block in blocks(page, "json")]
    return [d for d in documents if isinstance(d, dict) and d.keys() <= {*Config.__struct_fields__}]


def page_id(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def pages_with(find):
    return pytest.mark.parametrize("page", [p for p in PAGES if find(p)], ids=page_id)


def matches(shown, real):
    """A page may leave fields and list items out."""
    if isinstance(shown, dict) and isinstance(real, dict):
        return all(key in real and matches(value, real[key]) for key, value in shown.items())
    if isinstance(shown, list) and isinstance(real, list):
        rest = iter(real)
        return all(any(matches(item, candidate) for candidate in rest) for item in shown)
    return shown == real


def replay(page, client):
    for line in "".join(blocks(page, "jsonrpc")).splitlines():
        if line.startswith(">"):
            client.socket.send(line[1:])
        elif line.startswith("<"):
            shown = json.loads(line[1:])
            # It may leave events out too, but no response.
            while not matches(shown, real := json.loads(client.socket.recv(TIMEOUT * 2))):
                assert real.get("method") == "stream", f"{line}\nbut got {real!r:.2000}"


@pytest.fixture(scope="module")
def config():
    return None  # the packaged default


@pytest.mark.timeout(300)
@pages_with(lambda page: "Save this as" not in page.read_text() and blocks(page, "jsonrpc"))
def test_exchanges(page, client):
    replay(page, client)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", PYTHON_PAGES)
def test_python_examples(name, gateway, monkeypatch):
    monkeypatch.setitem(sys.modules, "towline", towline)
    monkeypatch.setenv("TOWLINE_URL", gateway.url)
    monkeypatch.setenv("TOWLINE_TOKEN", TOKEN)
    [source] = blocks(ROOT / f"docs/{name}.md", "python")
    exec(source, {})


def test_the_plugin_tutorials(tmp_path):
    names = re.findall(r"Save this as `(\w+\.py)`", TUTORIAL.read_text())
    for name, source in zip(names, blocks(TUTORIAL, "python"), strict=True):
        (tmp_path / name).write_text(source)
    config = {key: value for part in configs(TUTORIAL) for key, value in part.items()}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        replay(TUTORIAL, client)


@pages_with(lambda page: "Save this as" not in page.read_text() and configs(page))
async def test_configurations(page, tmp_path):
    """Every backend, API tool and provider checks its own settings, as at a start."""
    environ = {name: name for name in re.findall(r"\$\{(\w+)\}", page.read_text())}
    (tmp_path / "box.qcow2").touch()  # which providers.md names
    for config in configs(page):
        (tmp_path / "config.json").write_text(json.dumps(config))
        file = load_config(tmp_path / "config.json", environ)
        assert not file.unset
        Runtime(file)


def without_blocks(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links(page):
    """The file and the anchor of each link within the repository."""
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_id)
def test_links(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", without_blocks(target), re.M)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, target


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {target for target, _ in links(readme)}


def test_generated_files_are_current():
    # In a new process, as this one has imported the tests' plugins, whose tools would be listed.
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        files = pool.submit(generated_files).result()
    stale = [path.name for path, content in files.items() if path.read_text() != content]
    assert not stale, "run `make generate`"
