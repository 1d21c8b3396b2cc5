"""A plugin's own code in a box."""

import re
import subprocess
import sys

import pytest

from sandbox.boxes import bundle
from sandbox.server.backends.resources.bash.in_box import shell
from tests.harness import ROOT, run_gateway, wait_for
from tests.test_docs import blocks, configs, replay

PAGE = ROOT / "docs/in-box.md"
PLUGIN = {
    "probe/__init__.py": '''
import importlib
from typing import Any
from sandbox.server.backends import Backend, Box, BoxError, tool
from .in_box import calls

class Probe(Backend):
    @tool("probe:call")
    async def call(self, name: str, arguments: list[Any] = [], *, box: Box) -> dict[str, Any]:
        """Call a function of `in_box`."""
        module, _, name = name.rpartition(".")
        module = importlib.import_module(f"probe.in_box.{module or 'calls'}")
        try:
            return {"value": await box.call(getattr(module, name), *arguments)}
        except BoxError as error:
            return {"errno": error.errno, "message": str(error)}

    @tool("probe:count")
    async def count(self, *, box: Box) -> int:
        """Count the bytes that a function streams."""
        from .in_box.mistakes import sends_much
        with await box.open(sends_much) as channel:
            return sum([len(data) async for data in channel])
''',
    "probe/in_box/__init__.py": "",
    "probe/in_box/late.py": "from . import shared\ndef answer() -> int: return shared.ANSWER",
    "probe/in_box/shared.py": "ANSWER = 42",
    "probe/in_box/needy.py": "import msgspec\ndef work(): pass",
    "probe/in_box/data.py": "def work(): return open(__file__ + '.txt').read()",
    "probe/in_box/mistakes.py": """
import asyncio, sys
from sandbox.in_box import wait

def exits(): sys.exit(3)
def lacks_key(): return {}["a"]
def returns_set(): return {1}
def raises_surrogate(): raise ValueError("a\\ud800")
async def exits_loop(channel): sys.exit(3)
async def uses_asyncio(channel): await asyncio.sleep(0)
async def sends_text(channel): await channel.send("text")
async def tells_much(channel): await channel.tell("x" * 2**20)
async def waits_for_error(channel): await wait(lambda: 1 / 0)
async def waits_for_later_error(channel): await wait([0].pop, timeout=0)
async def waits_for_closed(channel): await wait(read=[-1])
async def sends_much(channel): await channel.send(bytes(3 * 2**20 + 1))
""",
    "probe/in_box/calls.py": """
import os, sys, time
from sandbox import in_box

def fail(kind): raise getattr(in_box, kind)("as asked")
async def fail_in_loop(channel, kind): fail(kind)
def read(path): open(path)
def same(value): return value
def text(length) -> str: return "x" * length
def misspelt(): import probe.in_box.nowhere.at_all  # must not keep boxes from starting
def lie() -> int: return "seven"
def sleep():
    with open("pid", "w") as file: file.write(str(os.getpid()))
    time.sleep(999)
async def modules(channel): return [*sys.modules, *__loader__.modules]
""",
}


def save(directory, files):
    for name, source in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)


def manual_plugin():
    names = re.findall(r"Save this as `([\w/]+\.py)`", PAGE.read_text())
    return dict(zip(names, blocks(PAGE, "python"), strict=True))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("probe")
    save(directory, PLUGIN | manual_plugin())
    resources = {"bash": {}, "probe": {"backend_class": "probe.Probe"}}
    with run_gateway(directory, {"resources": resources | configs(PAGE)[0]["resources"]}) as served:
        yield served


def call(client, name, *arguments):
    return client.call("probe:call", name=name, arguments=arguments)


def test_the_manuals_example(client):
    replay(PAGE, client)


@pytest.mark.parametrize("function", ["fail", "fail_in_loop"])
def test_errors_keep_their_kind(client, function):
    codes = {"InvalidParams": -32602, "TimedOut": -32002, "Unavailable": -32003}
    for kind, code in (codes | {"OverLimit": -32004, "NotPermitted": -32005}).items():
        error = client.error("probe:call", name=function, arguments=[kind])
        assert (error.code, error.message) == (code, "as asked")


def test_a_refusal_by_the_kernel_keeps_its_errno(client):
    assert call(client, "read", "a") == {"errno": 2, "message": "No such file or directory: a"}


def test_plain_values_come_back_as_they_went(client):
    value = {"a": [None, True, -1, 0.1, "é"]}
    assert call(client, "same", value) == {"value": value}


def test_a_result_that_is_wrong_or_too_large_fails_only_its_call(client):
    assert "declared type: Expected `int`" in call(client, "lie")["message"]
    assert client.error("probe:call", name="text", arguments=[2**20]).code == -32004
    assert call(client, "text", 2) == {"value": "xx"}


def test_a_module_is_sent_with_the_first_call_that_needs_it(client):
    before = call(client, "modules")["value"]
    assert not [name for name in before if re.search(r"\.(late|shared|search|jobs)\b", name)]
    assert call(client, "late.answer") == {"value": 42}
    assert "probe.in_box.shared" in call(client, "modules")["value"]


def test_an_import_that_the_box_lacks_is_named_each_time(client):
    for _ in range(2):
        assert "No module named 'msgspec'. A box has" in call(client, "needy.work")["message"]
    assert "no other code or files" in call(client, "data.work")["message"]


def test_a_mistake_in_in_box_code_is_named_and_fails_only_its_call(client):
    client.sh("V=kept")
    for function, words in {
        "exits": "SystemExit: 3",
        "lacks_key": "KeyError: 'a'",
        "returns_set": "but no set",
        "raises_surrogate": "a\ufffd",
        "exits_loop": "SystemExit: 3",
        "uses_asyncio": "can't use asyncio",
        "sends_text": "takes bytes, not str",
        "waits_for_error": "ZeroDivisionError",
        "waits_for_later_error": "IndexError",
        "waits_for_closed": "negative",
    }.items():
        assert words in call(client, f"mistakes.{function}")["message"]
    assert client.error("probe:call", name="mistakes.tells_much").code == -32004
    assert client.sh("echo $V") == "kept\n"


def test_more_bytes_than_a_frame_holds_can_be_sent_at_once(client):
    assert client.call("probe:count") == 3 * 2**20 + 1


def test_a_plain_function_holds_up_nothing_and_ends_with_its_call(client):
    sleeping = client.start("probe:call", name="sleep")
    pid = wait_for(lambda: client.bash("cat pid")["stdout"])
    client.call("call:cancel", id=sleeping)
    assert client.failure(sleeping).code == -32800
    wait_for(lambda: client.bash(f"test -e /proc/{pid}")["exit_code"])


def test_only_in_box_code_is_ever_sent():
    with pytest.raises(TypeError, match="`in_box` package"):
        bundle.with_imports("sandbox.config")
    assert bundle.with_imports(shell.__name__)["sandbox.server.backends"].source == ""


def test_a_detached_program_leaves_no_trace_in_the_import_system(tmp_path, monkeypatch):
    source = "import sys\ndef main(): print(len(sys.meta_path), 'alone' in str([*sys.modules]))"
    save(tmp_path, {"alone/__init__.py": "", "alone/in_box.py": source})
    monkeypatch.syspath_prepend(tmp_path)
    from alone.in_box import main

    def run(detach):
        program = bundle.bundle(main, detach=detach)
        return subprocess.check_output(bundle.LOADER_ARGV, input=program).split()

    assert (run(detach=False), run(detach=True)) == ([b"4", b"True"], [b"3", b"False"])


def test_mypy_checks_a_calls_arguments_and_result(tmp_path):
    files = manual_plugin()
    files["wordcount/__init__.py"] += (
        "\n\nasync def wrong(box: Box) -> str:\n"
        "    await box.open(in_box.count_down, start='2')\n"
        "    return await box.call(in_box.count, path='a')\n"
    )
    save(tmp_path, files)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "wordcount"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    last = files["wordcount/__init__.py"].count("\n")
    assert {int(line) for line in re.findall(r":(\d+): error", report)} == {last - 1, last}, report
