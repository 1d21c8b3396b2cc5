"""Getting a program of several modules, such as the supervisor, to a place that has only `python3`.

Compiling it there would add a third to a box's start. So a bundle holds bytecode, and beside that
the sources, for a Python of another version.
"""

import marshal
import shutil
import subprocess
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from sandbox.boxes.supervisor.place import SYSTEM_PATH

# Reads a bundle from stdin, serves imports from it, and calls `main` in the module that it names.
_LOADER = """\
import marshal,os,sys,_frozen_importlib as machinery,_frozen_importlib_external as external
def take(size,data=b""):
 while len(data)<size: data+=os.read(0,size-len(data)) or sys.exit(1)
 return data
entry,packages,magic,modules,sources=marshal.loads(take(int(take(9))))
load=marshal.loads
if magic!=external.MAGIC_NUMBER: modules,load=load(__import__("zlib").decompress(sources)),str
class Bundle:
 def find_spec(name,*_):
  if name in modules: return machinery.ModuleSpec(name,Bundle,is_package=name in packages)
 def create_module(spec): pass
 def exec_module(module): exec(load(modules.pop(module.__name__)),vars(module))
sys.meta_path.insert(0,Bundle)
__import__(entry,fromlist=["main"]).main()
"""

_COMPILER = """\
import importlib.util, marshal, sys
sources = marshal.load(sys.stdin.buffer)
code = {name: marshal.dumps(compile(sources[name], name, "exec", optimize=2)) for name in sources}
marshal.dump((importlib.util.MAGIC_NUMBER, code), sys.stdout.buffer, 4)
"""

#: Runs the bundle that comes first on its stdin. One more word names it in `ps`.
LOADER_ARGV = ("python3", "-I", "-S", "-X", "utf8", "-c", _LOADER)
#: What a provider runs in the place, with the stream on its stdin and stdout.
SUPERVISOR_ARGV = (*LOADER_ARGV, "towline-supervisor")


@cache
def supervisor_bundle() -> bytes:
    """The first bytes of every box's stream. The first call blocks: make it in a thread."""
    files = (Path(__file__).parent / "supervisor").glob("[!_]*.py")
    sources = {f"supervisor.{file.stem}": file.read_text(encoding="utf-8") for file in files}
    return bundle(sources, entry="supervisor.main")


def bundle(sources: Mapping[str, str], *, entry: str) -> bytes:
    """Pack modules, given by their full names, for LOADER_ARGV. This blocks."""
    packages = {name[:at] for name in sources for at, sign in enumerate(name) if sign == "."}
    modules = dict.fromkeys(packages, "") | dict(sources)
    fallback = zlib.compress(marshal.dumps(modules, 4))
    payload = marshal.dumps((entry, packages, *compile_for_boxes(modules), fallback), 4)
    return b"%9d%s" % (len(payload), payload)


def compile_for_boxes(sources: dict[str, str]) -> tuple[bytes, dict[str, bytes]]:
    """Return a magic number, and each source as marshalled code for that Python. This blocks.

    It is the system's Python if there is one, as that is what bubblewrap's boxes run.
    """
    if sys.platform == "linux" and (system := shutil.which("python3", path=SYSTEM_PATH)):
        with suppress(subprocess.CalledProcessError, OSError):  # too old, say
            return _compile_with(system, sources)
    return _compile_with(sys.executable, sources)


def _compile_with(python: str, sources: dict[str, str]) -> tuple[bytes, dict[str, bytes]]:
    command = [python, "-I", "-S", "-c", _COMPILER]
    done = subprocess.run(command, input=marshal.dumps(sources, 4), capture_output=True, check=True)
    magic, code = marshal.loads(done.stdout)
    return magic, code
