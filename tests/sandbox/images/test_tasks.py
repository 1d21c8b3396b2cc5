"""What an evaluation does with a real Debian image."""

import functools
import hashlib
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.rigs import images, pythons, rootfs
from tests.sandbox.images.hosts import ORDINARY, ROOT, Host, open_host
from tests.sandbox.providers.suite import ProviderSuite
from tests.sandbox.vm.applications import CHINESE, becomes, open_terminal

pytestmark = pytest.mark.slow

CONTROL = "Package: tides\nVersion: 1\nArchitecture: all\nMaintainer: Towline\nDescription: tides\n"


class ImageSuite(ProviderSuite):
    """The provider suite, where every box comes from the root filesystem `tar`."""

    @pytest.fixture(scope="class")
    @classmethod
    def config(cls, tar, allowed, tmp_path_factory):
        network = {"mode": "allowlist", "allow": [f"127.0.0.1:{allowed.server_port}"]}
        host = Host(tmp_path_factory.mktemp("store"), box={"network": network}, image="only")
        host.add("only", tar)
        return host.config | {"storage": {"path": str(host.storage)}}


class TestDebian(ImageSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def tar(cls):
        return rootfs.tarball().read_bytes()


class TestBusyBox(ImageSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def tar(cls, busybox):
        return busybox

    # These run python3, curl, pgrep or GNU's tar in the shell.
    test_usage_is_measured = None
    test_terminals_can_be_opened = None
    test_an_archive_of_someone_elses_files_unpacks = None
    test_the_proxy_reaches_what_is_allowed = None
    test_there_is_no_other_way_out = None
    test_tls_is_opened_for_a_secret_s_host_and_trusted = None
    test_a_preview_leads_to_a_server_in_the_box = None
    test_each_box_has_its_own_localhost_and_files = None
    test_a_dropped_socket_ends_the_box = None
    test_a_killed_gateway_ends_the_box = None
    test_a_lost_box_fails_its_calls_and_reset_gives_another = None


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    """Serve an apt repository and a folder of wheels on loopback, and give the port."""
    folder = tmp_path_factory.mktemp("repositories")
    with tarfile.open(images.python_packages()) as tar:
        tar.extractall(folder, filter="data")
    for path, content in {
        "DEBIAN/control": CONTROL,
        "DEBIAN/postinst": "#!/bin/sh -e\nadduser --system tides\nchown tides /usr/bin/tides\n",
        "usr/bin/tides": "#!/bin/sh\necho high water\n",
    }.items():
        (file := folder / "package" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
        file.chmod(0o2755 if path == "usr/bin/tides" else 0o755)
    rootfs.run("dpkg-deb", "--build", folder / "package", folder / "tides.deb")
    deb = (folder / "tides.deb").read_bytes()
    listing = f"Filename: tides.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (folder / "Packages").write_text(CONTROL + listing)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def task_image(registry):
    with tarfile.open(images.python_packages()) as tar:
        project = [
            images.entry(
                member.name.replace("project", "testbed", 1), tar.extractfile(member).read()
            )
            for member in tar
            if member.name.startswith("project/") and member.isfile()
        ]
    layers = [images.debian_for_tasks().read_bytes(), images.layer(*project)]
    return registry.push("task/toolz", layers, WorkingDir="/testbed")


@pytest.mark.parametrize("user", [ROOT, ORDINARY])
def test_a_task_is_pulled_set_up_and_graded_as_two_users(user, registry, task_image, repositories):
    site = f"host.internal:{repositories}"
    box = {"network": {"mode": "allowlist", "allow": [site]}}
    box["mounts"] = [{"source": "/var/tmp", "target": "/out", "writable": True}]  # as --project
    with (
        open_host(user, box, images=[f"{registry.address}/task/*"], **registry.settings) as host,
        host.serving() as gateway,
        gateway.connect(f"image={task_image}&workspace=task") as client,
    ):
        client.sh("rm -f /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*{prox,mmdeb}*")
        client.sh(f"echo 'deb [trusted=yes] http://{site} ./' > /etc/apt/sources.list")
        client.sh("apt-get update && apt-get install -y tides")
        assert client.sh("tides; stat -c %U /usr/bin/tides") == "high water\ntides\n"
        client.sh("cp -a /usr/bin/sudo /tmp/a; tar cC /tmp a | tar xC /opt; test -u /opt/a")
        client.sh(f"pip install --no-index --trusted-host {site} -f http://{site}/wheels/ pytest")
        client.sh("adduser --disabled-password --gecos '' dev && chown -R dev /testbed")
        client.sh("echo 'dev ALL=NOPASSWD: ALL' > /etc/sudoers.d/dev")
        for grader in "dev", "root":
            result = client.call("bash:exec", argv=images.RUN_TESTS, user=grader)
            assert result["exit_code"] == 0 and " passed" in result["stdout"], result
        assert client.sh("stat -c %U .pytest_cache; su dev -c 'sudo whoami'") == "dev\nroot\n"

        look = "tides; stat -c %U /usr/bin/tides; su dev -c 'sudo whoami'; dpkg --verify tides"
        seen, saved = client.sh(f"cd /opt; {look}"), client.call("session:checkpoint")["checkpoint"]
        with gateway.connect(f"checkpoint={saved}") as fork:
            assert fork.sh(f"pwd; {look}") == f"/opt\n{seen}"
            assert fork.call("bash:exec", argv=images.RUN_TESTS, user="dev")["exit_code"] == 0
            fork.sh(
                "apt-get remove -y tides && pip uninstall -y pytest && test ! -e /usr/bin/tides"
            )
        with gateway.connect("workspace=task&if_held=take_over") as later:
            assert later.sh(look) == seen


def test_every_tool_works_where_python3_is_too_old_for_the_tools(tmp_path):
    old = pythons.install("3.6")
    # Mounts save building such an image.
    mounts = [{"source": source} for source in ("/usr", "/etc/fonts", str(old))]
    host = Host(tmp_path, box={"mounts": mounts, "env": {"PATH": f"{old}/bin:/usr/bin"}})
    host.config["resources"] |= {"vm": {}, "browser": {}}
    host.image("import", rootfs.tarball(), "debian")
    with host.serving() as gateway, gateway.connect("image=debian&cwd=/testbed") as client:
        assert client.sh("python3 -V").startswith("Python 3.6.")
        first = client.call("code:run", code="(x := 6) * 7")
        assert first["value"] == "42" and "python3 is 3.6 here" in first["stderr"]
        assert client.call("code:run", code="x")["stderr"] == ""

        open_terminal(client)
        client.call("vm:type", text=CHINESE)
        becomes(lambda: client.bash("cat typed")["stdout"], CHINESE)

        client.call("file:write", path="index.html", content="<h1>High water</h1>")
        job = client.call("bash:start", command="python3 -m http.server 80")["job"]
        client.call("bash:read", job=job, pattern="Serving")
        assert "High water" in str(client.call("browser:navigate", url="http://localhost"))
