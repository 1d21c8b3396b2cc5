"""What a bubblewrap box can't reach, with the gateway as root and as an ordinary user."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import (
    TOKEN,
    run_gateway,
    towline,
    towline_command,
    towline_environment,
    wait_for,
)
from tests.rigs import needs
from tests.sandbox.limits.hosts import ORDINARY_USER, as_ordinary_user, stop_wrapped

SHELL = {"box": {"provider": "bubblewrap"}, "resources": {"bash": {}}}


STARTS = [
    "forked, as ourselves",
    "forked, as an ordinary user",
    "by bwrap, as an ordinary user",
    pytest.param("by bwrap, as ourselves", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=STARTS)
def gateway(request):
    directory = Path(tempfile.mkdtemp(prefix="towline-test-"))  # which only its owner may enter
    project = directory / "project"
    (project / "out/docs/api").mkdir(parents=True)
    for folder in "out", "out/docs", "out/docs/api":
        (project / folder).chmod(0o777)
    (project / "data").mkdir()  # open to boxes' user, whatever the gateway's umask
    (project / "notes.txt").write_text("shared\n")
    mounts = [
        {"source": ".", "target": "/project"},
        {"source": "out/docs/api", "target": "/out/docs/api", "name": "guarded"},
        {"source": "out", "target": "/out", "writable": True},
        {"source": "notes.txt", "target": "/proc/version"},
    ]
    config = {
        "box": {
            "provider": "bubblewrap",
            "providers": {"bubblewrap": {"zygote": "forked" in request.param}},
            "mounts": mounts,
            "env": {"GREETING": "hello"},
            "limits": {"memory_mb": 2048},
        },
        "resources": {"bash": {}},
    }
    try:
        command = as_ordinary_user(project) if "ordinary" in request.param else None
        if command:
            for folder in directory, project / "data":
                os.chown(folder, ORDINARY_USER, ORDINARY_USER)
        env = {"PRIVATE": "hush"}
        with run_gateway(project, config, command=command, env=env, umask=0o027) as running:
            assert ("bwrap starts each box" in running.log) == ("bwrap" in request.param)
            yield running
            if command:
                stop_wrapped(running)
    finally:
        shutil.rmtree(directory)


def test_the_hosts_private_files_are_absent(gateway, client):
    paths = [Path.home(), "/root", "/etc/shadow", "/etc/ssl/private", gateway.directory]
    paths += ["/etc/maven/settings.xml", "/etc/nginx/nginx.conf", "/sys/class"]
    assert client.sh("find /run ! -type d") == ""
    assert client.sh(f"ls -d {' '.join(map(str, paths))} 2>/dev/null; ls /home") == "agent\n"
    assert "Read-only" in client.bash("touch /usr/bin/x")["stderr"]


def test_mounts_and_variables_but_not_the_configuration_among_them(gateway, client):
    assert client.sh("cat /project/notes.txt; echo $GREETING | tee /out/file") == "shared\nhello\n"
    assert (gateway.directory / "out/file").read_text() == "hello\n"
    assert client.bash("touch /project/new")["exit_code"] != 0
    assert client.bash("cat /project/config.json")["stdout"] == ""


def test_a_mount_can_cover_a_part_of_proc(client):
    assert client.sh("cat /proc/version") == "shared\n"


def test_files_in_a_mount_are_as_private_as_the_gateways_umask_makes_them(gateway, client):
    client.sh("touch /out/private")
    assert (gateway.directory / "out/private").stat().st_mode & 0o777 == 0o640


def test_the_source_of_a_mount_stays_in_place_inside_a_writable_one(client):
    for _ in "a new box", "a box on layers":
        for path in "/out/docs", "/out/docs/api":
            assert "busy" in client.bash(f"mv {path} {path}-moved")["stderr"]
        client.sh("touch /out/docs/api/page")
        client.call("session:restore", checkpoint=client.call("session:checkpoint")["checkpoint"])


def test_a_read_only_mount_holds_inside_a_writable_one_that_is_listed_later(client):
    client.call("session:open", resource="box", options={"mounts": ["guarded"]})
    assert "Read-only" in client.bash("touch /out/docs/api/new")["stderr"]


def test_the_folders_of_what_is_hidden_stay_in_place(tmp_path):
    (settings := tmp_path / "project/settings").mkdir(parents=True)
    (tmp_path / "project").chmod(0o777)
    config = SHELL | {"box": {"mounts": [{"source": "..", "target": "/project", "writable": True}]}}
    config["storage"] = {"path": "../new/state"}  # which this first start makes
    with run_gateway(settings, config) as gateway, gateway.connect() as client:
        for folder in "settings", "new":
            assert "busy" in client.bash(f"mv /project/{folder} /project/moved")["stderr"]
        assert client.bash("cat /project/settings/config.json")["stdout"] == ""


def test_no_mount_may_follow_a_link_that_boxes_could_change(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/latest").symlink_to("/usr/share")
    (tmp_path / "alias").symlink_to("out/latest")
    mounts = [{"source": "out", "writable": True}, {"source": "alias/doc"}]
    (tmp_path / "config.json").write_text(json.dumps(SHELL | {"box": {"mounts": mounts}}))
    refusal = towline(tmp_path, "serve", "--port", "0", timeout=60).stderr
    assert "box.mounts[1].source" in refusal and "out/latest" in refusal


def test_nor_may_the_storage_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/state").symlink_to(tmp_path)
    box = {"mounts": [{"source": "out", "writable": True}]}
    config = SHELL | {"box": box, "storage": {"path": "out/state/towline"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "change the link" in towline(tmp_path, "serve", "--port", "0", timeout=60).stderr


def test_a_mount_shows_nothing_of_the_storage_folder(gateway, client):
    with gateway.connect() as other:
        other.sh("touch theirs")
        assert list(gateway.directory.glob("data/towline/boxes/*/*/workspace/theirs"))
        assert client.sh("find /project/data") == "/project/data\n/project/data/towline\n"


def test_the_gateways_environment_and_port_are_out_of_reach(gateway, client):
    everything = client.sh("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; true")
    assert "WORKSPACE" in everything and "hush" not in everything and TOKEN not in everything
    assert "refused" in client.bash(f"echo >/dev/tcp/127.0.0.1/{gateway.port}")["stderr"]
    through_proxy = (
        f"curl -s --noproxy '' -w '%{{http_code}}' http://127.0.0.1:{gateway.port}/healthz"
    )
    assert client.sh(through_proxy).endswith("403")


def test_a_program_that_ignores_the_proxy_meets_the_same_policy(gateway, client):
    assert client.sh("getent hosts host.internal").startswith("198.18.")
    assert "refused" in client.bash(f"echo >/dev/tcp/host.internal/{gateway.port}")["stderr"]


def test_sessions_see_nothing_of_each_other(gateway, client):
    client.sh("touch mine /tmp/mine ~/mine /dev/shm/mine; sleep 999 &")
    with gateway.connect() as other:
        assert (
            other.sh("find . /tmp ~ /dev/shm -name mine; cat /proc/*/comm | grep -c sleep; true")
            == "0\n"
        )


def test_no_process_of_a_box_is_root(gateway, client):
    assert client.sh("grep CapEff /proc/self/status") == "CapEff:\t0000000000000000\n"
    inside = gateway.boxed("bash", "python3")
    assert inside
    assert not gateway.find(lambda p: p in inside and 0 in (*p.uids(), *p.gids()))


def test_a_box_keeps_no_privilege_and_no_descriptor_from_its_start(client):
    status = dict(line.split(":\t") for line in client.sh("cat /proc/1/status").splitlines())
    assert {int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    held = client.sh("readlink /proc/1/fd/*; true").splitlines()
    assert all(name.startswith(("/dev/null", "/memfd:", "pipe:", "socket:")) for name in held)
    assert len({name for name in held if name.startswith("socket:")}) == 2  # stream and proxy
    for kind in "cgroup", "ipc", "mnt", "net", "pid", "user", "uts":
        theirs = client.sh(f"readlink /proc/1/ns/{kind}").strip()
        assert theirs != os.readlink(f"/proc/self/ns/{kind}")


def test_the_supervisors_program_is_on_a_read_only_mount(client):
    flags = client.sh("""python3 -c 'import os; print(os.statvfs("/proc/1/exe").f_flag)'""")
    assert int(flags) & os.ST_RDONLY


def test_a_box_cannot_raise_its_share_of_what_the_kernel_rations(gateway, client):
    for name in "max_net_namespaces", "max_inotify_instances":
        assert client.bash(f"echo 99999 >/proc/sys/user/{name}")["exit_code"] != 0
    if "bwrap starts" not in gateway.log:  # whose limits are on a namespace around the box's own
        assert client.sh("cat /proc/sys/user/max_net_namespaces") == "1024\n"


def test_files_in_shared_memory_are_limited_and_the_mounts_stay_as_they_were(client):
    wait_for(lambda: int(client.sh("stat -fc %c /dev/shm")) <= 2048 * 32)
    for path in ("/", "/dev/shm"):
        assert client.sh(f"findmnt -no VFS-OPTIONS {path}").startswith("rw,nosuid,nodev")


def test_they_are_limited_too_in_a_box_that_bubblewrap_starts(tmp_path):
    box = {"limits": {"memory_mb": 512}, "providers": {"bubblewrap": {"zygote": False}}}
    with run_gateway(tmp_path, SHELL | {"box": box}) as gateway, gateway.connect() as client:
        wait_for(lambda: int(client.sh("stat -fc %c /dev/shm")) == 512 * 32)
        assert client.sh("findmnt -no VFS-OPTIONS /dev/shm").startswith("rw,nosuid,nodev")


def test_a_bubblewrap_that_is_too_old_is_named(tmp_path):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)  # for the boxes' user
        bwrap = Path(directory, "bwrap")
        bwrap.write_text(
            "#!/bin/sh\n"
            'case "$*" in *--size*) echo "bwrap: Unknown option --size" >&2; exit 1; esac\n'
            f'exec {shutil.which("bwrap")} "$@"'
        )
        bwrap.chmod(0o755)
        box = {"provider": "bubblewrap", "providers": {"bubblewrap": {"zygote": False}}}
        env = {"PATH": f"{directory}:{os.environ['PATH']}"}
        with (
            run_gateway(tmp_path, SHELL | {"box": box}, env=env, ready=False) as gateway,
            gateway.connect() as client,
        ):
            assert "bubblewrap 0.7" in client.error("bash:run", command="true").message


def test_a_box_has_none_of_roots_groups(tmp_path):
    needs.root("give the gateway a group")
    with run_gateway(tmp_path, SHELL, extra_groups=[4242]) as gateway, gateway.connect() as client:
        assert client.sh("grep Groups /proc/self/status").split() == ["Groups:"]


def test_an_ordinary_users_groups_still_open_a_mount():
    with tempfile.TemporaryDirectory() as directory:
        command = as_ordinary_user(directory, subordinate_ids=True)
        command[command.index("--clear-groups")] = "--groups=4242"
        (data := Path(directory, "data.txt")).write_text("the team's\n")
        os.chown(data, 0, 4242)
        data.chmod(0o640)
        config = SHELL | {"box": {"mounts": [{"source": "data.txt", "target": "/data.txt"}]}}
        with (
            run_gateway(directory, config, command=command) as gateway,
            gateway.connect() as client,
        ):
            assert client.sh("cat /data.txt") == "the team's\n"
            checkpoint = client.call("session:checkpoint")["checkpoint"]
            client.call("session:restore", checkpoint=checkpoint)
            assert client.sh("cat /data.txt") == "the team's\n"


def test_a_new_box_sees_what_the_host_has_mounted_since_the_start(tmp_path):
    needs.root("mount a filesystem")
    (source := tmp_path / "disk").mkdir()
    config = SHELL | {"box": {"mounts": [{"source": "disk", "target": "/disk"}]}}
    command = ["unshare", "--mount", *towline_command()]  # where, as in a container, none spreads
    with run_gateway(tmp_path, config, command=command) as gateway, gateway.connect() as earlier:
        assert earlier.sh("ls /disk") == ""
        script = 'mount -t tmpfs none "$0" && touch "$0/new"'
        inside = ["nsenter", "--mount", f"--target={gateway.process.pid}"]
        subprocess.run([*inside, "sh", "-c", script, source], check=True)
        with gateway.connect() as later:
            assert later.sh("ls /disk") == "new\n"
        assert earlier.sh("echo alive >/dev/null; ls /disk") == ""


def test_a_box_starts_with_one_locale_setting_and_no_ignored_signal(client):
    assert client.sh("env | grep -e ^LC_ -e ^LANG") == "LANG=C.UTF-8\n"
    ignored = int(client.sh("grep SigIgn /proc/self/status").split()[1], 16)
    # Not 32 and 33, which are glibc's own: its posix_spawn, which make uses, leaves them ignored.
    assert not [number for number in signal.valid_signals() if ignored >> (number - 1) & 1]


@pytest.mark.parametrize("writable", [False, True])
def test_a_mounted_hosts_file_is_used_as_it_is(tmp_path, writable):
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 mine\n")
    hosts.chmod(0o666)
    mount = {"source": str(hosts), "target": "/etc/hosts", "writable": writable}
    config = SHELL | {"box": {"provider": "bubblewrap", "mounts": [mount]}}
    with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
        assert client.sh("cat /etc/hosts") == hosts.read_text() == "127.0.0.1 mine\n"


def test_an_agent_cannot_kill_its_supervisor_by_accident(client):
    client.bash("touch kept; pkill -9 python; pkill -INT python; kill -9 -1")
    assert client.sh("ls") == "kept\n"


def test_doctor_names_the_cure_for_restricted_user_namespaces(tmp_path):
    (tmp_path / "config.json").write_text('{"box": {"provider": "bubblewrap"}}')
    # An ordinary user, in a namespace whose limit on further ones is zero.
    script = 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"'
    restricted = [
        "unshare",
        "--map-user=1000",
        "--map-group=1000",
        "--keep-caps",
        "sh",
        "-c",
        script,
        "sh",
    ]
    restricted += ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]
    command, env = [*restricted, *towline_command("doctor")], towline_environment(tmp_path)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "user.max_user_namespaces" in done.stdout, done
