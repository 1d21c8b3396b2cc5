"""Getting the supervisor into a place that has only `python3`."""

import importlib.util
import marshal
from functools import cache
from pathlib import Path

# Reads the bundle from stdin, and serves imports from it. Compiling would take longer than all the
# rest of a box's start, so the bundle has bytecode too, for a Python that shares our magic number.
_LOADER = """\
import marshal,os,sys,_frozen_importlib as machinery,_frozen_importlib_external as external
def take(size,data=b""):
 while len(data)<size: data+=os.read(0,size-len(data)) or sys.exit(1)
 return data
magic,modules=marshal.loads(take(int(take(9))))
modules={name:forms[magic==external.MAGIC_NUMBER] for name,forms in modules.items()}
class Bundle:
 def find_spec(name,*_): return machinery.ModuleSpec(name,Bundle,is_package="." not in name) if name in modules else None
 def create_module(spec): pass
 def exec_module(module):
  form=modules.pop(module.__name__)
  exec(form if isinstance(form,str) else marshal.loads(form),vars(module))
sys.meta_path.insert(0,Bundle)
from supervisor.main import main
main()
"""  # noqa: E501

#: What a provider runs in the place, with the stream on its stdin and stdout.
SUPERVISOR_ARGV = ("python3", "-I", "-S", "-X", "utf8", "-c", _LOADER, "towline-supervisor")


@cache
def bundle() -> bytes:
    """The first bytes of every stream. The first call reads and compiles: make it in a thread."""
    modules = {}
    for path in (Path(__file__).parent / "supervisor").glob("*.py"):
        name = f"supervisor.{path.stem}".removesuffix(".__init__")
        source = path.read_text(encoding="utf-8")
        code = compile(source, name, "exec", dont_inherit=True, optimize=2)
        modules[name] = (source, marshal.dumps(code))
    payload = marshal.dumps((importlib.util.MAGIC_NUMBER, modules), 4)
    return b"%9d%s" % (len(payload), payload)
