"""The filter alone, under bubblewrap. test_bubblewrap.py and test_ssh.py show that boxes get it."""

import os
import subprocess
import tempfile

import pytest

from sandbox.boxes.linux.seccomp import ARCHITECTURES, compile_filter
from schemas.errors import Unavailable
from tests.rigs import needs

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="uses x86-64's numbers")

MB = 1024 * 1024
#: Prints the outcome of one raw system call. `file` is a descriptor of an empty file.
CALL = """
import ctypes, errno, os, sys
file = os.open("/tmp/file", os.O_RDWR | os.O_CREAT)
libc = ctypes.CDLL(None, use_errno=True)
failed = libc.syscall(*map(ctypes.c_long, eval(sys.argv[1]))) < 0
print(errno.errorcode[ctypes.get_errno()] if failed else "ok")
"""
#: Exits with the error number of one call of the 32-bit ABI.
CALL_32 = """
void _start(void) {
    int result;
    asm volatile("int $0x80" : "=a"(result) : "a"(NUMBER), "b"(FIRST), "c"(1), "d"(0));
    asm volatile("int $0x80" : : "a"(1), "b"(result < 0 ? -result : 0));
}
"""


def filtered(*command, max_allocation=None, **options):
    with tempfile.TemporaryFile() as program:
        os.pwrite(program.fileno(), compile_filter(max_allocation=max_allocation), 0)
        box = [needs.program("bwrap", "bubblewrap"), "--unshare-all", "--uid", "1000"]
        box += ["--ro-bind", "/", "/", "--tmpfs", "/tmp", "--dev", "/dev", "--proc", "/proc"]
        done = subprocess.run(
            [*box, "--chdir", "/tmp", "--seccomp", str(program.fileno()), *command],
            pass_fds=[program.fileno()],
            env={"PATH": "/usr/bin:/bin", "HOME": "/tmp"},
            capture_output=True,
            text=True,
            **options,
        )
    assert done.returncode == 0, done
    return done.stdout.strip()


def outcome(call, **options):
    return filtered("python3", "-IS", "-c", CALL, call, **options)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        pytest.param("425, 0, 0", "EPERM", id="io_uring_setup"),
        pytest.param("250, -1", "EPERM", id="keyctl"),
        pytest.param("321, -1, 0, 0", "EPERM", id="bpf"),
        pytest.param("323, 1", "EPERM", id="userfaultfd"),
        pytest.param("165, 0, 0, 0, 0, 0", "EPERM", id="mount"),
        pytest.param("430, 0, 0", "ENOSYS", id="fsopen"),
        pytest.param("435, 0, 0", "ENOSYS", id="clone3"),
        pytest.param("39 | 1 << 30,", "ENOSYS", id="x32"),
        pytest.param("272, 0x10020000", "EPERM", id="a mount namespace"),
        pytest.param("272, 0x70000000", "ok", id="Chromium's namespaces"),
        pytest.param("16, file, 0x5412, 0", "EPERM", id="TIOCSTI"),
        pytest.param("16, file, 0x5412 | 1 << 32, 0", "EPERM", id="TIOCSTI, upper half set"),
        pytest.param("16, file, 0x5401, 0", "ENOTTY", id="TCGETS"),
        pytest.param("41, 2, 1, 0", "ok", id="TCP"),
        pytest.param("41, 16, 3, 0", "ok", id="routing netlink"),
        pytest.param("41, 16, 3, 12", "EAFNOSUPPORT", id="netfilter netlink"),
        pytest.param("41, 17, 3, 0", "EAFNOSUPPORT", id="AF_PACKET"),
        pytest.param("41, 40, 1, 0", "EAFNOSUPPORT", id="AF_VSOCK"),
        pytest.param("54, file, 0, 64, 0, 0", "EPERM", id="iptables"),
        pytest.param("54, file, 1, 2, 0, 0", "ENOTSOCK", id="SO_REUSEADDR"),
        pytest.param("285, file, 0, 0, 2 << 20", "ok", id="fallocate"),
    ],
)
def test_a_call(call, expected):
    assert outcome(call) == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("285, file, 0, 0, (1 << 20) + 1", "ENOSPC"),
        ("285, file, 1, 0, 1 << 32", "ENOSPC"),
        ("285, file, 0, 0, 1 << 20", "ENOTSUP"),
        ("285, file, 1, 0, 4096", "ENOTSUP"),
        ("285, file, 3, 0, 1 << 32", "ok"),  # punches a hole
        ("16, file, 0x4030582A, 0", "ENOTSUP"),  # FS_IOC_RESVSP64
    ],
)
def test_preallocation_under_a_checked_disk_limit(call, expected):
    assert outcome(call, max_allocation=MB) == expected


def test_posix_fallocate_writes_instead():
    script = "fallocate --posix -l 512K file && du -k file"
    assert filtered("sh", "-c", script, max_allocation=MB) == "512\tfile"


@pytest.mark.parametrize(
    ("number", "first", "error"),
    [(20, 0, 0), (359, 2, 0), (359, 40, 97), (102, 1, 38), (288, -1, 1)],
    ids=["getpid", "TCP", "AF_VSOCK", "socketcall", "keyctl"],
)
def test_32_bit_programs_run_under_the_same_rules(number, first, error):
    needs.program("gcc", "gcc")
    build = f"gcc -m32 -nostdlib -static -DNUMBER={number} -DFIRST={first} -xc - -o call"
    assert filtered("sh", "-c", f"{build} && ./call; echo $?", input=CALL_32) == str(error)


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_every_machine_has_a_filter_that_the_kernel_would_take(machine):
    assert 300 < len(compile_filter(max_allocation=MB, machine=machine)) / 8 <= 4096


def test_an_unknown_machine_is_named():
    with pytest.raises(Unavailable, match="vax"):
        compile_filter(max_allocation=None, machine="vax")
