"""The check for tracebacks blames the test that caused one, and no other."""

import re
import subprocess
import sys

from tests.harness import ROOT

TESTS = """
import pytest
from tests.gateway.sample import sample_config, sample_gateway

@pytest.fixture(scope="module")
def config():
    return sample_config(pause=0.05)

def test_in_a_call(client):
    client.error("leak", how="bug")

def test_in_a_late_cleanup(client):
    client.call("counter:add", amount=13)

def test_innocent(client):
    client.call("echo")

@pytest.mark.expect_traceback("ValueError")
def test_expected(client):
    client.error("leak", how="bug")

@pytest.mark.expect_traceback("KeyError")
def test_in_its_own_gateway(tmp_path):
    with sample_gateway(tmp_path) as gateway, gateway.connect() as client:
        client.error("leak", how="bug")
"""


def test_the_guilty_tests_fail(tmp_path):
    (tmp_path / "conftest.py").write_text("from tests.conftest import *")
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", tmp_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    blamed = set(re.findall(r"^(?:ERROR|FAILED) \S*::(\w+)", output, re.MULTILINE))
    assert blamed == {"test_in_a_call", "test_in_a_late_cleanup", "test_in_its_own_gateway"}, output
