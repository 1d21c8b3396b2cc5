"""Follows a page of the manual from top to bottom, as a reader in a clone would.

| A fenced block                      | The reader                                            |
|-------------------------------------|-------------------------------------------------------|
| after "Save this as `NAME`:"        | saves it                                              |
| `sh`                                | runs each line                                        |
| `python`                            | pastes it into one interpreter, which lasts the page  |
| `text`                              | compares it with what the block before it printed     |
| `LANGUAGE from=PATH`                | finds it in that file                                 |

In the last two, `…` stands for any text.
"""

import io
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout

from tests.harness import ROOT, towline_command, towline_environment

BLOCK = re.compile(
    r"(?:Save\sthis\sas\s`(?P<name>[^`]+)`:\n\n)?"
    r"^```(?P<language>\w+)(?: from=(?P<source>\S+))?\n(?P<text>.*?)^```",
    re.M | re.S,
)


def pattern_of(shown):
    """A regular expression for a quotation, whose lines may be indented otherwise."""
    parts = [
        [re.escape(line.strip()) for line in part.strip().split("\n")] for part in shown.split("…")
    ]
    return re.compile(".*".join(r"\s*\n\s*".join(lines) for lines in parts), re.S)


class Reader:
    """`replacements` maps the addresses that pages name to those that the test really uses."""

    def __init__(self, directory, env, replacements):
        self.directory, self.replacements = directory, replacements
        self.variables = {}
        (directory / "examples").mkdir()
        for example in (ROOT / "examples").glob("*.*"):
            (directory / "examples" / example.name).write_text(self.read(example))
        # The virtual environment. tests/test_install.py really installs the client.
        (packages := directory / "packages").mkdir()
        (packages / "towline").symlink_to(ROOT / "gateway/client")
        (programs := directory / ".venv/bin").mkdir(parents=True)
        for name, command in {
            "towline": towline_command(),
            "python": [sys.executable],
            "pytest": [sys.executable, "-m", "pytest"],
        }.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (programs / name).chmod(0o755)
        self.env = towline_environment(directory, env | {"PYTHONPATH": f"{packages}:{ROOT}"})
        self.env["PATH"] = f"{programs}:{self.env['PATH']}"

    def read(self, path):
        text = (ROOT / path).read_text()
        for named, real in self.replacements.items():
            text = text.replace(named, real)
        return text

    def follow(self, page, instead=None):
        """Follow a page's text.

        `instead` maps each command that a test can't run as it is written to a function that
        stands in for it, and returns its output if the page shows that.
        """
        instead, printed = dict(instead or {}), None
        for block in BLOCK.finditer(page):
            name, language, source, text = block.groups()
            if name:
                (self.directory / name).write_text(text)
            elif source:
                assert pattern_of(text).search(self.read(source)), f"{source} lacks {text}"
            elif language == "sh":
                printed = "".join(
                    instead.pop(line)() or "" if line in instead else self.run(line)
                    for line in text.splitlines()
                )
            elif language == "python":
                printed = self.paste(text)
            elif language == "text":
                assert pattern_of(text).fullmatch(printed.strip()), f"{text}\nbut got\n{printed}"
        assert not instead, "the page has no such commands"

    def run(self, line):
        done = subprocess.run(
            ["bash", "-c", line],
            cwd=self.directory,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}"
        return done.stdout

    def paste(self, source):
        with redirect_stdout(io.StringIO()) as output:
            exec(source, self.variables)
        return output.getvalue()
