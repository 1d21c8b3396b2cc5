"""The supervisor on a Python that isn't the gateway's, and lacks what conda's builds lack."""

import importlib.util
import sys

from sandbox.boxes import bundle
from tests.harness import run_gateway

PYTHON = f"""#!{sys.executable}
import importlib.util, os, sys, _frozen_importlib_external as external
del os.memfd_create
external.MAGIC_NUMBER = importlib.util.MAGIC_NUMBER = b"other"
exec(sys.argv[sys.argv.index("-c") + 1])
"""


def test_bytecode_is_for_the_python_that_boxes_run(tmp_path, monkeypatch):
    python = tmp_path / "python3"
    python.write_text(PYTHON)
    python.chmod(0o755)
    monkeypatch.setattr(bundle, "SYSTEM_PATH", str(tmp_path))
    assert bundle.compile_for_boxes({"a": "x = 1"})[0] == b"other"
    python.write_text("#!/bin/sh\nexit 1")  # as one that is too old would
    assert bundle.compile_for_boxes({"a": "x = 1"})[0] == importlib.util.MAGIC_NUMBER


def test_a_shell_works_on_it_from_source(tmp_path):
    (tmp_path / "python3").write_text(PYTHON)
    (tmp_path / "python3").chmod(0o755)
    config = {"box": {"provider": "none"}, "resources": {"bash": {}}}
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    with run_gateway(tmp_path, config, env=env) as gateway, gateway.connect() as client:
        assert (
            client.sh(
                "cat; tr '\\0' ' ' </proc/$PPID/cmdline | grep -c " + str(tmp_path), stdin="a"
            )
            == "a1\n"
        )
