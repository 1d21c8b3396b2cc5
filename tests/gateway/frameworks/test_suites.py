"""The suites that the frameworks ship, unmodified. `suites/` has the fixtures that they ask for."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

#: deepagents' `write` now overwrites, and its `glob` gives absolute paths, of files alone.
OUTDATED = [
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
]
ON_ASYNCIO = """
import pytest

@pytest.fixture
def anyio_backend():
    return "asyncio"
"""


@pytest.fixture
def outcomes(run, tmp_path):
    """Run a suite. Return the number of its tests, and what became of those that didn't pass."""

    def outcomes(extra, suite, *options, code=0):
        shutil.copy(Path(__file__).parent / "suites" / suite.partition("::")[0], tmp_path)
        (tmp_path / "conftest.py").write_text(ON_ASYNCIO)
        run(extra, "pytest", suite, "--tb=short", "--junitxml=report.xml", *options, code=code)
        cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
        return len(cases), {case.get("name"): child.tag for case in cases for child in case}

    return outcomes


def test_inspect(outcomes):
    assert outcomes("inspect-ai", "inspect_suite.py", "-o", "anyio_mode=auto") == (50, {})


def test_pydantic_ai(outcomes):
    optional = "test_native_realpath_keeps_the_working_dir_and_missing_names"
    assert outcomes("pydantic-ai", "pydantic_suite.py") == (48, {optional: "skipped"})


def test_deepagents_but_for_what_its_own_backend_fails(outcomes):
    failures, mode = dict.fromkeys(OUTDATED, "failure"), "--asyncio-mode=auto"
    ours = outcomes("deepagents", "deepagents_suite.py::TestTowline", mode, code=1)
    assert ours == (86, failures)
    alike = "-k", "glob or existing_file"
    reference = outcomes("deepagents", "deepagents_suite.py::TestReference", mode, *alike, code=1)
    assert reference[1].items() >= failures.items()
