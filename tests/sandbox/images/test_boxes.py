"""Boxes from images, under a gateway that is root and under one that is not."""

import fcntl
import os
import shutil
import stat
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.harness import TIMEOUT, RpcFailure, alive, wait_for
from tests.rigs.images import entry, layer, write_layout
from tests.sandbox.images.hosts import ALONE, ORDINARY, ROOT, Host, open_host
from tests.sandbox.limits.hosts import ORDINARY_USER
from tests.sandbox.providers.suite import assert_system_calls_are_filtered

NOBODY = 65534
NS_GET_PARENT, NS_GET_OWNER_UID = 0xB702, 0xB704


@pytest.fixture(scope="module", params=[ROOT, ORDINARY])
def host(request, registry):
    box = {"limits": {"disk_mb": 32, "memory_mb": 250, "processes": 40}, "spares": 0}
    settings = registry.settings | {"images": [f"{registry.address}/*"]}
    with open_host(request.param, box, **settings) as host:
        # A folder of the user that boxes run as, with the configuration and the storage in it.
        if request.param == ROOT:
            os.chown(host.directory, NOBODY, NOBODY)
        mount = {"source": str(host.directory), "target": "/host", "writable": True, "name": "host"}
        host.config["box"]["mounts"] = [mount]
        yield host


@pytest.fixture(scope="module")
def gateway(host):
    with host.serving() as running:
        yield running


@pytest.fixture(scope="module")
def base(registry, busybox):
    return registry.push("busybox", [busybox])


@pytest.fixture
def client(gateway, base):
    with gateway.connect(f"image={base}") as connected:
        yield connected


def uppers(host):
    return list(host.storage.glob("boxes/*/*/upper"))


def test_every_tool_works_with_neither_bash_nor_python(client):
    assert client.bash("which bash python3")["stdout"] == ""
    client.sh("cd /etc; export V=1; f() { echo F; }")
    assert client.sh("pwd; echo $V; f") == "/etc\n1\nF\n"
    client.call("file:write", path="/opt/note", content="tide\n")
    assert "/opt/note" in str(client.call("file:search", pattern="tide", path="/opt"))
    code = "import sqlite3, ssl; open('/opt/note').read()"
    assert client.call("code:run", code=code)["value"] == r"'tide\n'"
    job = client.call("bash:start", command="tty", pty=True)["job"]
    assert "/dev/pts/" in client.call("bash:read", job=job, pattern="pts/")["stdout"]


def test_it_has_root_and_other_users_and_none_is_the_hosts_root(host, client):
    client.sh(
        "echo new:x:1000:0::/:/bin/sh >> /etc/passwd; touch /a /b; chown new /b; chmod u+s /a"
    )
    assert client.bash("su new -c 'id -un; rm -f /a'")["stdout"] == "new\n"
    assert client.sh("id -un; stat -c %U /a /b /home/app") == "root\nroot\nnew\napp\n"
    (upper,) = [upper for upper in uppers(host) if (upper / "b").exists()]
    expected = (2_000_000_000, 2_000_001_000) if host.user == ROOT else (ORDINARY_USER, 3_000_999)
    assert tuple((upper / name).stat().st_uid for name in "ab") == expected
    top = upper.parent.stat()  # which keeps the host's users from that set-uid file
    assert (stat.S_IMODE(top.st_mode), top.st_uid) == (
        0o700,
        0 if host.user == ROOT else expected[0],
    )
    assert (
        not {"proc", "dev", "sys"} & set(os.listdir(upper)) and not (upper / "etc/hosts").exists()
    )


def test_any_user_may_listen_on_a_low_port(client):
    client.sh("su app -c 'httpd -p 80'")


def test_root_is_confined(client):
    assert_system_calls_are_filtered(client)
    for command in (
        "mount -t tmpfs none /tmp",
        "mknod /tmp/null c 1 3",
        "hostname other",
        "ip link set lo down",
        "echo 1 > /proc/sys/kernel/shmmax",
        "touch /dev/.towline/ld.so",
        "touch /proc/1/exe",
        "chmod 600 /dev/null",
    ):
        assert client.bash(command)["exit_code"] != 0, command
    held = client.sh("ls -l /proc/1/fd /proc/1/cwd /proc/1/root | grep -o -- '-> /.*'").split()
    assert {path for path in held if not path.startswith(("->", "/memfd", "/tmp", "/dev/"))} <= {
        "/",
        "/workspace",
        "(deleted)",
    }


def test_env_workdir_user_and_deletions_are_honoured(gateway, registry, busybox):
    lower = layer(entry("gone"), entry("emptied/old"), entry("task/tool", b"#!/bin/sh", mode=0o755))
    upper = layer(
        entry(".wh.gone"),
        entry("emptied/.wh..wh..opq"),
        entry("emptied/new", b"x", mtime=1_000_000, uid=1234),
        entry("emptied/same", kind="link", linkname="emptied/new"),
        entry("etc/resolv.conf", kind="symlink", linkname="/run/nowhere"),
    )
    defaults = {"Env": ["PATH=/task:/bin", "LANG=de_DE", "A=b=c"], "User": "app"}
    layers = [busybox, layer(), lower, layer(), upper]
    name = registry.push("task", layers, WorkingDir="/task", **defaults)
    with gateway.connect(f"image={name}") as client:
        assert client.sh("pwd; whoami; echo ~ $LANG $A ${PATH%:*}; which tool").splitlines() == [
            *("/task", "app", "/home/app de_DE b=c /task:/bin", "/task/tool")
        ]
        assert (
            client.sh("ls /emptied; stat -c '%U %Y %h' /emptied/new")
            == "new\nsame\napp 1000000 2\n"
        )
        assert client.sh("test ! -e /gone && grep -c nameserver /etc/resolv.conf") == "1\n"
        assert "ermission denied" in client.error("file:write", path="/a", content="").message
        assert client.call("bash:exec", argv=["whoami"], user="root")["stdout"] == "root\n"


def test_shells_jobs_and_cells_have_what_bashrc_activates_but_a_graders_program_has_not(
    gateway, registry, busybox
):
    bashrc = b'[ -z "$PS1" ] && return\necho noise; cd /; export ACTIVE=yes$ACTIVE; f() { echo F; }'
    name = registry.push("activated", [busybox, layer(entry("root/.bashrc", bashrc))])
    with gateway.connect(f"image={name}") as client:
        assert client.call("code:run", code="import os; os.getenv('ACTIVE')")["value"] == "'yes'"
        for shell in "main", "other":
            assert client.sh("echo $ACTIVE $PWD; f", shell=shell) == "yes /workspace\nF\n"
        assert "ACTIVE" not in client.call("bash:exec", argv=["env"])["stdout"]
        client.call("session:restore", checkpoint=client.call("session:checkpoint")["checkpoint"])
        assert client.sh("echo $ACTIVE; echo exit > ~/.bashrc") == "yes\n"
        assert client.sh("echo alive", shell="third") == "alive\n"


def test_sessions_see_nothing_of_each_other_or_of_the_storage(gateway, client, base):
    client.sh("echo mark | tee /mark /dev/shm/mark >> /etc/hosts; rm /bin/vi; sleep 600 &")
    with gateway.connect(f"image={base}") as other:
        other.call("session:open", resource="box", options={"mounts": ["host"]})
        assert (
            other.bash("cat /mark /dev/shm/mark; grep mark /etc/hosts; pidof sleep")["stdout"] == ""
        )
        assert other.sh("ls /bin/vi; ls -A /host/data/towline") == "/bin/vi\n"
        assert other.bash("cat /host/config.json")["stdout"] == ""


def test_root_owns_in_a_mount_what_the_boxes_user_owns_on_the_host(host, client):
    client.call("session:open", resource="box", options={"mounts": ["host"]})
    assert client.sh("touch /host/made; stat -c %U /host /host/made") == "root\nroot\n"
    assert (host.directory / "made").stat().st_uid == host.directory.stat().st_uid


def test_set_id_bits_can_be_set_on_the_boxs_own_disk_but_not_in_a_mount(host, client):
    client.call("session:open", resource="box", options={"mounts": ["host"]})
    client.sh("cd /tmp; touch a b /host/plain; mkdir /host/shared; chown app b")
    client.sh("chmod 4755 a; su app -c 'chmod 2755 /tmp/b'; chmod 6750 b; chmod 2775 /host/shared")
    assert client.call("session:checkpoint")["not_saved"] == []
    client.call("code:run", code="import os; os.fchmod(os.open('/tmp/c', os.O_CREAT), 0o4700)")
    for command in "chmod 4777 /host/plain", "su app -c 'chmod 4777 a'":
        assert "not permitted" in client.bash(command)["stderr"]
    assert client.sh("stat -c %a a b c /host/shared") == "4755\n6750\n4700\n2775\n"
    assert client.bash("cat /proc/$(pidof towline-chmod)/environ")["exit_code"]
    client.bash("kill -9 -1")
    client.bash("chmod 4777 /host/plain")
    assert stat.S_IMODE((host.directory / "plain").stat().st_mode) == 0o644


def test_under_root_the_kernels_quotas_for_a_user_are_the_boxs_own(host, gateway, client):
    client.sh("true")
    (supervisor,) = gateway.named("towline-monitor")[-1].children()
    namespace = os.open(f"/proc/{supervisor.pid}/ns/user", os.O_RDONLY)
    with ExitStack() as opened, suppress(PermissionError):  # at the host's, which has no parent
        while True:
            opened.callback(os.close, namespace)
            parent = fcntl.ioctl(namespace, NS_GET_PARENT)
            owner = int.from_bytes(fcntl.ioctl(namespace, NS_GET_OWNER_UID, bytes(4)), "little")
            namespace = parent
    assert owner >= 2_000_065_536 if host.user == ROOT else owner == ORDINARY_USER


def test_git_has_a_name_to_commit_under(client):
    assert "name = agent" in client.sh("cat /etc/gitconfig; echo '[core]' >> /etc/gitconfig")


def test_links_in_an_image_lead_no_mount_outside_and_uncover_no_secret(
    host, gateway, registry, busybox
):
    # The mount covers the link that led to it, so that /host then leads nowhere.
    links = layer(
        entry("host", kind="symlink", linkname="/trap/link"),
        entry("trap/link", kind="symlink", linkname="/trap"),
    )
    outward = layer(entry("host", kind="symlink", linkname=f"{'../' * 9}{host.directory}/escaped"))
    for number, (top, found) in enumerate(
        [(links, "/trap"), (outward, f"{host.directory}/escaped")]
    ):
        with gateway.connect(f"image={registry.push(f'links:{number}', [busybox, top])}") as client:
            client.call("session:open", resource="box", options={"mounts": ["host"]})
            result = client.bash(f"cd {found}; ls gateway.log; cat config.json; ls data/towline")
            assert result["stdout"] == "gateway.log\n"
    assert not (host.directory / "escaped").exists()


@pytest.mark.parametrize(
    "filler",
    [
        "mkdir -m 700 in; for n in $(seq 64); do fill > in/$n || exit; done",
        'for n in $(seq 3 9); do eval "exec $n>a"; rm a; fill >&$n || exit; done',
    ],
    ids=["in a private folder", "in nameless files"],
)
def test_any_user_is_held_to_the_disk_limit(client, filler):
    fill = "fill() { head -c 30000000 /dev/zero && sleep 0.3; }"
    client.call("file:write", path="/fill", content=f"{fill}; {filler}")
    result = client.bash("su app -c 'cd; sh /fill'")
    assert (result["exit_code"] != 0, result["limit"]) == (True, "disk")


def test_memory_is_limited(client):
    result = client.call("code:run", code="bytearray(400_000_000).upper()")
    assert result["limit"] == "memory"
    assert client.sh("echo alive") == "alive\n"


def test_the_processes_of_all_users_count_together(client):
    code = """import os, time
for started in range(100):
    try:
        if os.fork() == 0:
            os.setuid(started); time.sleep(600)
    except OSError:
        break
    time.sleep(0.005)
started"""
    assert 30 < int(client.call("code:run", code=code)["value"]) < 40


def test_a_killed_zygote_costs_no_box_and_is_replaced(gateway, client, base):
    client.sh("V=kept")
    [template] = gateway.directory.glob("data/towline/boxes/*/dev-images*")
    (zygote := gateway.named("towline-monitor")[0].parent()).kill()
    wait_for(lambda: not alive([zygote]))
    with gateway.connect(f"image={base}") as other:
        assert (other.sh("echo new"), client.sh("echo $V")) == ("new\n", "kept\n")
    assert list(template.parent.glob("dev-images*")) == [template]
    wait_for(lambda: not psutil.pid_exists(zygote.pid))  # its task has ended, and reaped it


def suspend_a_zygote_as_it_starts(host, gateway, client):
    """Make the first call for a box from an image. Return the call, and the zygote."""
    earlier = set(gateway.processes())
    call = client.start("bash:run", command="true")
    deadline = time.monotonic() + TIMEOUT
    while not list(host.storage.glob("boxes/*/dev-images")):  # too brief to sleep
        assert time.monotonic() < deadline
    zygote = min(set(gateway.processes()) - earlier, key=lambda process: process.pid)
    zygote.suspend()
    return call, zygote


@pytest.mark.slow
def test_a_zygote_that_hangs_as_it_starts_is_given_up(busybox):
    with open_host(ROOT, {"spares": 0}) as host:
        host.add("busybox", busybox)
        with host.serving() as gateway, gateway.connect("image=busybox") as client:
            call, zygote = suspend_a_zygote_as_it_starts(host, gateway, client)
            with pytest.raises(RpcFailure, match="did not start within 60 s"):
                client.finish(call, 2 * TIMEOUT)
            assert not alive([zygote])
            assert client.sh("echo hi") == "hi\n"


def test_a_zygote_whose_first_session_leaves_as_it_starts_serves_the_next(busybox):
    """Two that started at once would garble the programs that they copy for their boxes."""
    with open_host(ROOT, {"spares": 0}) as host:
        host.add("busybox", busybox)
        with host.serving() as gateway, gateway.connect("image=busybox") as second:
            with gateway.connect("image=busybox") as first:
                _, zygote = suspend_a_zygote_as_it_starts(host, gateway, first)
            wait_for(lambda: not list(host.storage.glob("boxes/*/[0-9]*")))
            call = second.start("bash:run", command="echo hi")
            wait_for(lambda: list(host.storage.glob("boxes/*/[0-9]*")))
            zygote.resume()
            assert second.finish(call)["stdout"] == "hi\n"
            assert [monitor.parent() for monitor in gateway.named("towline-monitor")] == [zygote]


@pytest.mark.parametrize("user", [pytest.param(ROOT, marks=pytest.mark.slow), ORDINARY])
def test_a_stuck_box_and_all_its_users_files_go_when_the_gateway_is_killed(user, busybox):
    with open_host(user, {"spares": 0}) as host:
        host.add("busybox", busybox)
        with host.serving() as gateway, gateway.connect("image=busybox") as client:
            client.sh("su app -c 'cd; mkdir -p a/b; chmod 0 a/b a; setsid sleep 600 &' &>/dev/null")
            (monitor,) = gateway.named("towline-monitor")
            processes = [monitor.parent(), monitor, *monitor.children(recursive=True)]
            monitor.children()[0].suspend()
            wait_for(lambda: monitor.children()[0].status() == psutil.STATUS_STOPPED)
            gateway.process.kill()
            wait_for(lambda: not alive(processes) and not list(host.storage.glob("boxes/*")))
        host.image("remove", "busybox")
        assert host.stored("layers") == []


@pytest.mark.slow
def test_a_user_without_subordinate_ids_has_root_alone_and_is_told_the_cure(busybox):
    with open_host(ALONE) as host:
        host.add("busybox", busybox)
        assert "usermod --add-subuids" in host.run("doctor")
        with host.serving() as gateway, gateway.connect("image=busybox") as client:
            assert client.sh("touch /a; whoami; stat -c %U /home/app") == "root\nroot\n"
            assert client.bash("chown app /a")["exit_code"] == 1


@pytest.mark.slow
def test_hundreds_of_layers_stack_and_a_checkpoint_keeps_its_image(tmp_path, busybox):
    layers = [busybox, *(layer(entry(f"many/{n}"), entry("last", b"%d" % n)) for n in range(300))]
    shutil.make_archive(tmp_path / "deep", "tar", write_layout(tmp_path / "layout", layers))
    host = Host(tmp_path)
    host.image("import", "deep.tar", "deep")
    with host.serving() as gateway:
        with gateway.connect("image=deep") as client:
            assert client.sh("ls /many | wc -l; cat /last; chown app /last") == "300\n299"
            client.call("session:checkpoint", name="kept")
        wait_for(lambda: not gateway.named("towline-monitor"))
        assert "in use by the checkpoint" in host.image("remove", "deep", code=1)
        host.add("deep", layer(entry("another")))
        with gateway.connect("checkpoint=kept") as client:
            assert client.sh("stat -c %U /last; test ! -e /another") == "app\n"


@pytest.mark.slow
def test_images_work_for_a_root_that_may_not_mount(busybox):
    with open_host(ROOT) as host:
        host.directory.chmod(0o755)
        host.config["storage"] = {"path": str(host.storage)}
        host.command = ["setpriv", "--bounding-set=-sys_admin", *host.command]
        host.add("busybox", busybox)
        with host.serving() as gateway, gateway.connect("image=busybox") as client:
            assert client.sh("rm /bin/vi; su app -c 'touch ~/a; stat -c %U ~/a'") == "app\n"
            assert "198.18." in client.bash("nslookup -type=a listed.test")["stdout"]
            with gateway.connect() as default:
                assert "198.18." in default.sh("getent hosts listed.test")
