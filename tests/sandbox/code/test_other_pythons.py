"""Cells on the oldest and the newest Python, which are conda's builds and not the gateway's."""

import pytest

from tests.harness import run_gateway
from tests.rigs import pythons

POOL = "import multiprocessing as m\ndef f(n): return -n\nm.Pool(2).map(f, [1, 2])"


@pytest.fixture(scope="module", params=[pythons.OLDEST_IN_BOX, pythons.NEWEST])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def gateway(config, version, tmp_path_factory):
    box = {
        "mounts": [{"source": str(pythons.install(version)), "target": "/python"}],
        "env": {"PATH": "/python/bin:/usr/bin:/bin"},
    }
    with run_gateway(tmp_path_factory.mktemp("gateway"), config | {"box": box}) as gateway:
        yield gateway


def test_values_errors_and_interrupts(cells, version):
    assert cells.value("import sys; '%d.%d' % sys.version_info[:2]") == repr(version)
    traceback = cells.run("import asyncio\nawait asyncio.sleep(0)\n1 / 0")["error"]["traceback"]
    assert traceback.count("File ") == 1 and "1 / 0" in traceback
    result = cells.run("while True: pass", timeout=0.1)
    assert (result["error"]["name"], result["restarted"]) == ("KeyboardInterrupt", False)


def test_a_pool_has_the_cells_functions(cells):
    assert cells.run(POOL, timeout=20)["value"] == "[-1, -2]"


def test_the_user_may_still_choose_a_start_method(cells):
    code = "import multiprocessing as m; m.set_start_method('spawn'); m.get_start_method()"
    assert cells.value(code) == "'spawn'"


def test_magics_and_display_objects(cells):
    code = "from IPython.display import HTML\nwords = !echo a\nHTML(f'<p>{words.s}')"
    assert cells.value(code) == "a"
