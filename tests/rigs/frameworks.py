"""Agent frameworks, each in an environment of its own with the client as users install it."""

import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tests.harness import ROOT, towline_environment
from tests.rigs import pythons, rootfs

CLIENT = ROOT / "clients/python"
#: By the client's extra: the framework, and what its suite needs.
PACKAGES = {
    "inspect-ai": ["inspect-ai==0.3.299", "pytest", "anthropic"],
    "deepagents": ["deepagents==0.7.32", "langchain-tests==1.1.9"],
    "pydantic-ai": ["pydantic-ai-slim[anthropic]==2.85.0", "pytest"],
    "harbor": ["harbor==0.26.0"],
}
#: Or they would call home.
OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": ""}


@dataclass
class Framework:
    programs: Path
    #: The folder that the client is installed in.
    client: Path

    def run(self, program, *arguments, cwd, **env):
        """Run one of its programs, and return the exit code and all the output."""
        env |= OFFLINE | {"PYTHONPATH": str(self.client), "PYTHONDONTWRITEBYTECODE": None}
        done = subprocess.run(
            [self.programs / program, *map(str, arguments)],
            cwd=cwd,
            env=towline_environment(cwd, env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout


def install(extra, directory):
    """The framework's environment is cached. The client is built anew, into `directory`."""
    project = tomllib.loads((CLIENT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"][extra]
    python = pythons.install("3.12") / "bin/python3" if extra == "harbor" else sys.executable
    programs = pythons.environment(*PACKAGES[extra], *declared, python=python, compiled=False)
    options = ["--no-deps", "--refresh-package=towline-client", f"--target={directory}"]
    rootfs.run(programs / "uv", "pip", "install", "-p", programs.parent, *options, CLIENT)
    return Framework(programs, directory)
