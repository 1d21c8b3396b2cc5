import pytest

from tests.harness import run_gateway
from tests.rigs import needs
from tests.sandbox.providers.suite import ProviderSuite, assert_system_calls_are_filtered

OVERFLOW = "echo 'int main() { volatile char a[1]; volatile int i = 1; return a[i]; }' > a.c"
LEAK = "echo 'void *malloc(unsigned long); int main() { for (int i = 9; i--;) malloc(7); }' > a.c"
EMPTY = "echo 'int main() {}' > a.c"
CHROMIUM = "/usr/lib/chromium/chromium-headless-shell --disable-background-networking"
#: For each program: its Debian package, a script, and a part of what that must print.
PROGRAMS = {
    "gdb": (
        "gdb",
        f"{EMPTY}; gcc -g a.c; gdb -batch -ex 'b main' -ex run -ex 'info proc' ./a.out",
        "Breakpoint 1, main",
    ),
    "strace": ("strace", "strace -f sh -c '/bin/true; /bin/true'", "exited with 0"),
    "gcc address": ("gcc", f"{OVERFLOW}; gcc -fsanitize=address a.c; ./a.out", "buffer-overflow"),
    "gcc leak": ("gcc", f"{LEAK}; gcc -w -fsanitize=leak a.c; ./a.out", "detected memory leaks"),
    "gcc thread": (
        "gcc",
        f"{EMPTY}; gcc -fsanitize=thread a.c; setarch -R ./a.out && echo clean",
        "clean",
    ),
    "node": ("nodejs", "node -p 'Object.keys(os.networkInterfaces())'", "'lo'"),
    "java": ("default-jre-headless", "java -version", "Runtime Environment"),
    # With its own sandbox, which needs namespaces.
    "chromium-headless-shell": (
        "chromium-headless-shell",
        f"{CHROMIUM} --dump-dom 'data:text/html,<script>document.write(6*7)</script>'",
        "<body>42",
    ),
}


class TestBubblewrap(ProviderSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls):
        needs.program("bwrap", "bubblewrap")
        return {"provider": "bubblewrap"}


@pytest.fixture(scope="module")
def filtered_box(tmp_path_factory):
    config = {"box": {"provider": "bubblewrap"}, "resources": {"bash": {}}}
    directory = tmp_path_factory.mktemp("gateway")
    with run_gateway(directory, config) as gateway, gateway.connect() as client:
        assert_system_calls_are_filtered(client)
        yield client


@pytest.mark.parametrize("program", PROGRAMS)
def test_demanding_programs_work_under_the_seccomp_filter(filtered_box, program):
    package, script, expected = PROGRAMS[program]
    needs.program(program.split()[0], package)
    output = filtered_box.bash(f"({script}) 2>&1")["stdout"]
    assert expected in output and "Error disabling" not in output, output
