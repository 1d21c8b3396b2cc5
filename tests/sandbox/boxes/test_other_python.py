"""The supervisor on a Python that isn't the gateway's, and lacks what conda's builds lack."""

import sys

from tests.harness import run_gateway

PYTHON = f"""#!{sys.executable}
import os, sys, _frozen_importlib_external as external
del os.memfd_create
external.MAGIC_NUMBER = b"other"  # so that the supervisor comes as source
exec(sys.argv[sys.argv.index("-c") + 1])
"""


def test_a_shell_works_on_it(tmp_path):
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
