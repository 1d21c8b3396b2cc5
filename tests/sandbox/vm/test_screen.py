import subprocess
import sys

import pytest

from tests.harness import ROOT, alive, run_gateway, wait_for
from tests.sandbox.vm.applications import RESTLESS, becomes, open_terminal, picture

ORANGE, BLACK = (255, 128, 0), (0, 0, 0)
ORANGE_WINDOW = "xterm -T Orange -bg '#ff8000' -geometry 40x10+200+100 -e sleep 600"
FIND_SERVER = "grep -lx Xtigervnc /proc/[0-9]*/comm | cut -d/ -f3"
# Each cell gets two colours of its own, which no PNG can compress.
NOISE = r"""
import os, random
columns, rows = os.get_terminal_size()
colour = lambda: ";".join(str(random.randrange(256)) for _ in "rgb")
for _ in range(columns * rows - 1):
    print(f"\033[38;2;{colour()};48;2;{colour()}m{chr(random.randrange(35, 127))}", end="")
open("drawn", "w")
input()
"""


def test_a_screenshot_shows_the_screen_whole_in_part_or_scaled(client):
    launched = client.call("vm:launch", command=ORANGE_WINDOW, timeout=60, screenshot=True)
    assert (launched["window"], launched["settled"]) == ("Orange", True)
    becomes(lambda: picture(client.call("vm:screenshot")).getpixel((300, 200)), ORANGE)
    whole = client.call("vm:screenshot")
    assert (whole["mime"], whole["width"], whole["height"]) == ("image/png", 1280, 800)

    region = {"x": 150, "y": 90, "width": 200, "height": 100}
    part = client.call("vm:screenshot", region=region)
    assert part["region"] == region
    assert picture(part).tobytes() == picture(whole).crop((150, 90, 350, 190)).tobytes()
    assert picture(client.call("vm:screenshot", region=region, scale=3)).size == (600, 300)

    half = client.call("vm:screenshot", scale=0.5)
    assert (half["scale"], half["width"]) == (0.5, 640)
    assert [picture(half).getpixel(at) for at in [(150, 100), (50, 100)]] == [ORANGE, BLACK]
    assert picture(client.call("vm:screenshot", format="jpeg")).getpixel((20, 20)) == BLACK

    assert "1280x800" in client.error("vm:screenshot", region=region | {"x": 1100}).message
    assert "4096" in client.error("vm:screenshot", scale=4).message


def test_an_action_returns_the_screen_even_if_it_never_settles(client):
    client.call("vm:launch", command=RESTLESS.replace("sleep 0.02", "true"), timeout=60)
    result = client.call("vm:move", x=1, y=1, screenshot=True)
    assert result["settled"] is False
    assert picture(result["screenshot"]).size == (1280, 800)


def test_a_busy_screen_of_the_chosen_size_fits_the_frame_and_states_its_scale(gateway):
    with gateway.connect(max_size=1024 * 1024) as client:
        client.call("session:open", resource="vm", options={"width": 2560, "height": 1440})
        client.bash("cat > noise.py", stdin=NOISE)
        client.call("vm:launch", command="xterm -fullscreen -e 'sleep 0.3; python3 noise.py'")
        wait_for(lambda: client.bash("test -e drawn")["exit_code"] == 0)
        wait_for(lambda: client.call("vm:screenshot")["scale"] < 1)
        image = client.call("vm:screenshot")
        assert image["region"] == {"x": 0, "y": 0, "width": 2560, "height": 1440}
        assert picture(image).width / image["scale"] == pytest.approx(2560)


def test_watch_sends_only_changes_while_other_calls_go_on(client):
    watch = client.start("vm:watch", format="png", scale=0.5)
    assert picture(client.next_event(watch)["data"]).getpixel((150, 100)) == BLACK
    client.call("vm:launch", command=ORANGE_WINDOW, timeout=60)
    while picture(client.next_event(watch)["data"]).getpixel((150, 100)) != ORANGE:
        pass

    def is_quiet():
        client.events(watch).clear()
        client.call("vm:screenshot")
        client.call("vm:wait", seconds=0.5)
        return not client.events(watch)

    wait_for(is_quiet, 20)
    client.call("call:cancel", id=watch)
    assert client.failure(watch).code == -32800
    assert picture(client.call("vm:screenshot")).getpixel((300, 200)) == ORANGE


def test_wait_can_end_at_a_change(client):
    client.call("vm:launch", command=RESTLESS, timeout=60)
    assert client.call("vm:wait", seconds=3600, until_change=True) == {}


def test_launch_reports_failure_and_programs_without_a_window(client):
    failure = client.error("vm:launch", command="no-such-program")
    assert "127" in failure.message and "no-such-program: command not found" in failure.message
    ended = client.call("vm:launch", command="echo $PWD", timeout=120)
    assert (ended["window"], client.sh(f"cat {ended['log']}")) == (None, "/workspace\n")
    running = client.call("vm:launch", command="sleep 600", timeout=0.1)
    assert running["window"] is None
    client.sh(f"kill -0 {running['pid']}")
    assert client.call("vm:launch", command=f"{ORANGE_WINDOW} &", timeout=60)["window"] == "Orange"


def test_programs_still_start_after_tmp_is_emptied(client):
    client.call("vm:launch", command="true")
    client.sh("rm -rf /tmp/*")
    assert client.call("vm:launch", command=ORANGE_WINDOW, timeout=60)["window"] == "Orange"


def test_the_shell_can_use_the_display_and_strangers_cannot(client):
    display = client.call("vm:launch", command="true")["display"]
    assert "1280x800" in client.sh(f"DISPLAY={display} xdpyinfo")
    assert client.bash(f"XAUTHORITY=/dev/null DISPLAY={display} xdpyinfo")["exit_code"] == 1


def test_each_session_has_its_own_desktop_which_goes_with_it(gateway, client):
    client.call("vm:screenshot")
    before = set(gateway.descendants())
    with gateway.connect() as other:
        other.call("vm:launch", command=f"setsid -f {ORANGE_WINDOW}; sleep 600", timeout=60)
        becomes(lambda: picture(other.call("vm:screenshot")).getpixel((300, 200)), ORANGE)
        assert picture(client.call("vm:screenshot")).getpixel((300, 200)) == BLACK
        started = set(gateway.descendants()) - before
        for name in "Xtigervnc", "openbox", "xterm":
            assert started & set(gateway.named(name))
        other.drop()
    wait_for(lambda: not alive(started))


def test_a_lost_desktop_says_so_and_can_be_replaced(client):
    watch = client.start("vm:watch")
    client.next_event(watch)
    client.sh(f"kill -KILL $({FIND_SERVER})")
    assert "session:close" in client.failure(watch).message
    for method, params in ("vm:screenshot", {}), ("vm:type", {"text": "a"}):
        assert "The desktop was lost" in client.error(method, **params).message
    client.call("session:close", resource="vm")
    open_terminal(client)
    client.call("vm:type", text="again")
    becomes(lambda: client.bash("cat typed")["stdout"], "again")
    client.call("session:close", resource="vm")
    assert client.sh(f"{FIND_SERVER}; ls /tmp /tmp/.X11-unix | grep -E '^(desktop|X)'; :") == ""


def test_the_desktop_outlives_a_signal_meant_for_other_python_programs(client):
    pid = open_terminal(client)
    client.sh(f"kill -TERM $(cut -d' ' -f4 /proc/{pid}/stat)")
    client.call("vm:type", text="still here")
    becomes(lambda: client.bash("cat typed")["stdout"], "still here")


def test_a_killed_helper_loses_the_desktop_and_not_the_box(client):
    pid = open_terminal(client)
    client.sh(f"kill -KILL $(cut -d' ' -f4 /proc/{pid}/stat)")
    assert "The desktop was lost" in client.error("vm:launch", command="true").message
    client.call("session:close", resource="vm")
    assert client.call("vm:launch", command=ORANGE_WINDOW, timeout=60)["window"] == "Orange"


def test_a_cancelled_launch_runs_on_and_holds_up_no_later_call(client):
    call = client.start("vm:launch", command="echo $$ > pid; exec sleep 600", timeout=120)
    pid = wait_for(lambda: client.bash("cat pid")["stdout"])
    client.call("call:cancel", id=call)
    assert client.failure(call).code == -32800
    assert client.call("vm:launch", command=ORANGE_WINDOW, timeout=60)["window"] == "Orange"
    client.sh(f"kill -0 {pid}")


def test_without_the_packages_the_error_names_them(tmp_path, config):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to("/usr/bin/python3")
    box = {
        "mounts": [{"source": str(tmp_path / "bin"), "target": "/bare"}],
        "env": {"PATH": "/bare"},
    }
    with (
        run_gateway(tmp_path / "gateway", config | {"box": box}) as gateway,
        gateway.connect() as client,
    ):
        failure = client.error("vm:screenshot")
    assert failure.code == -32003
    assert "tigervnc-standalone-server openbox" in failure.message


def test_importing_the_backend_loads_no_heavy_library():
    script = "import sys, sandbox.server.backends.resources.vm; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"PIL", "numpy", "asyncssh", "cryptography"} & set(loaded)


def test_a_desktop_has_few_watchers(client):
    calls = [client.start("vm:watch") for _ in range(8)]
    for call in calls:
        client.next_event(call)
    assert client.error("vm:watch").code == -32004


def test_a_checkpoint_says_that_the_desktop_is_not_saved(client):
    client.call("vm:screenshot")
    losses = client.call("session:checkpoint")["not_saved"]
    assert losses == ["vm: the desktop, with its windows and programs"]
    assert client.call("vm:screenshot")  # it goes on after the pause
