"""What the Kubernetes provider does before it reaches a cluster."""

import copy
import json
import os
import socket
import subprocess
import sys

import anyio
import pytest
from httpx2.websockets import WebSocketDisconnect
from hypothesis import given
from hypothesis import strategies as st

from sandbox.boxes.bundle import python_command
from sandbox.boxes.providers.kubernetes.exec_stream import ExecStream
from sandbox.boxes.providers.kubernetes.in_box import copy_image, init, pass_stdio
from sandbox.boxes.providers.kubernetes.manifest import (
    has_own_user,
    pod_manifest,
    requests_used_as_limits,
)
from sandbox.boxes.providers.kubernetes.settings import KubernetesSettings, PodTemplate
from sandbox.config import load_config
from schemas.config import LimitsConfig
from tests.harness import ROOT, run_gateway, towline
from tests.rigs.daemon import free_port


def config(box=None, **settings):
    providers = {"kubernetes": {"kubeconfig": "kubeconfig"} | settings}
    box = {"provider": "kubernetes", "providers": providers} | (box or {})
    return {"box": box, "resources": {"bash": {}}}


def refusal(directory, **options):
    with run_gateway(directory, config(), **options) as gateway, gateway.connect() as client:
        failure = client.error("bash:run", command="true")
    assert failure.code == -32003
    return failure.message + gateway.log


def manifest(spec):
    settings = KubernetesSettings(pod_template=PodTemplate(spec=spec))
    return pod_manifest("an-image", settings, LimitsConfig())


@pytest.mark.parametrize(
    ("mistaken", "cause"),
    [
        (config({"mounts": [{"source": "."}]}), "Give it volumes"),
        (config(namespace="../other"), "kubernetes.namespace"),
        (config(pod_template={"nodeSelector": {}}), "unknown field `nodeSelector`"),
        (config(pod_template={"spec": {"containers": {}}}), "Expected `array`"),
        (config(pod_template={"spec": {"containers": [{"name": "main"}]}}), "sidecar"),
        (config(pod_template={"spec": {"containers": [{"name": "box"}] * 2}}), "sidecar"),
        (config(pod_template={"spec": {"containers": [{"name": "box", "image": "x"}]}}), "`image`"),
    ],
)
def test_a_mistake_stops_the_start(tmp_path, mistaken, cause):
    (tmp_path / "config.json").write_text(json.dumps(mistaken))
    result = towline(tmp_path, "serve", "--port", "0")
    assert result.returncode != 0 and cause in result.stderr and "Traceback" not in result.stderr


def test_a_missing_library_is_named(tmp_path):
    hidden = "import sys; sys.modules['lightkube'] = None; import gateway.cli as c; c.main()"
    assert "pip install lightkube" in refusal(tmp_path, command=[sys.executable, "-c", hidden])


def test_a_missing_kubeconfig_is_named(tmp_path):
    assert f"{tmp_path}/kubeconfig not found" in refusal(tmp_path)


def test_a_broken_kubeconfig_is_not_quoted(tmp_path):
    (tmp_path / "kubeconfig").write_text("users:\n- user: {token: hunter2: [\n")
    said = refusal(tmp_path)
    assert "not a kubeconfig" in said and "hunter2" not in said


def test_a_server_that_is_down_is_asked_again_for_each_box(tmp_path):
    kubeconfig = {
        "clusters": [{"name": "c", "cluster": {"server": f"https://127.0.0.1:{free_port()}"}}],
        "users": [{"name": "u", "user": {"token": "hunter2"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    said = refusal(tmp_path)
    assert said.startswith("No answer from the Kubernetes API server") and "hunter2" not in said


def test_the_shipped_configuration_loads():
    environ = {"TOWLINE_TOKEN": "t", "POD_NAME": "towline-0"}
    file = load_config(ROOT / "deploy/kubernetes/config.json", environ)
    assert file.config.server.replica == "towline-0" and not file.unset


def test_a_template_merges_and_is_left_unchanged():
    box = {"name": "box", "volumeMounts": [{"name": "big", "mountPath": "/workspace"}]}
    spec = {
        "hostname": None,
        "restartPolicy": "Always",
        "containers": [box],
        "initContainers": [{"name": "side"}],
    }
    before = copy.deepcopy(spec)
    pod = manifest(spec)["spec"]
    assert spec == before
    assert "hostname" not in pod and pod["restartPolicy"] == "Never"
    assert [container["name"] for container in pod["initContainers"]] == ["copy-image", "side"]
    mounts = pod["containers"][0]["volumeMounts"]
    assert [m for m in mounts if m["mountPath"] == "/workspace"] == box["volumeMounts"]
    assert "/tmp" in [m["mountPath"] for m in mounts]


@pytest.mark.parametrize("user", [1000, None])
def test_boxes_that_may_share_a_user_share_no_count_of_processes(user):
    spec = {"securityContext": {"runAsUser": user}}
    assert not has_own_user(PodTemplate(spec=spec))
    pod = manifest(spec)["spec"]
    assert pod["securityContext"].get("runAsUser") == user
    assert str(LimitsConfig().processes) not in pod["containers"][0]["command"]


def test_a_pod_with_its_own_user_namespace_gets_an_id_that_is_mapped():
    assert 0 < manifest({"hostUsers": False})["spec"]["securityContext"]["runAsUser"] < 65536
    assert manifest({})["spec"]["securityContext"]["runAsUser"] >= 2**30


def test_where_limits_are_lowered_to_requests_a_box_requests_its_whole_disk():
    admitted = manifest({})
    assert requests_used_as_limits(admitted) == []
    admitted["spec"]["containers"][0]["resources"]["limits"]["ephemeral-storage"] = "256Mi"
    lowered = requests_used_as_limits(admitted)
    spec = pod_manifest("an-image", KubernetesSettings(), LimitsConfig(disk_mb=999), lowered)[
        "spec"
    ]
    for container in *spec["containers"], *spec["initContainers"]:
        requests = container["resources"]["requests"]
        assert (requests["ephemeral-storage"], requests["memory"]) == ("999Mi", "256Mi")


def test_the_route_check_passes_only_if_it_was_made_and_found_no_route(monkeypatch):
    monkeypatch.setattr(init, "SECONDS_FOR_A_POLICY_TO_APPLY", 0.1)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as api:
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.getsockname()[1]))
        assert "can reach the cluster's network" in init.network_problem()
    assert init.network_problem() == ""

    def without_dns(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    assert "can't be checked" in init.network_problem()


def test_a_pods_scripts_copy_its_directories_and_join_its_streams(tmp_path):
    (tmp_path / "image/workspace").mkdir(parents=True)
    (tmp_path / "image/workspace/task").write_text("fix it")
    directories = f"{tmp_path}/volume", f"{tmp_path}/image/workspace", f"{tmp_path}/image/tmp"
    subprocess.run(python_command(copy_image, *directories), check=True)
    assert (tmp_path / "volume/workspace/task").read_text() == "fix it"
    assert (tmp_path / "volume/tmp").is_dir()

    name, pipe = f"test-box-{os.getpid()}", subprocess.PIPE
    with (
        subprocess.Popen(python_command(init, name, "50", "0", "any", "rev")) as first,
        subprocess.Popen(python_command(pass_stdio, name), stdin=pipe, stdout=pipe) as stream,
    ):
        try:
            stream.stdin.write(b"olleh\n")
            stream.stdin.close()
            assert first.wait(50) == 0 and stream.stdout.readline() == b"hello\n"
        finally:
            stream.kill()


@given(st.lists(st.tuples(st.integers(1, 3), st.binary(max_size=50))), st.integers(1, 60))
def test_stdout_comes_whole_and_apart_from_the_rest(messages, size):
    class Socket:
        remaining = iter(messages)

        async def receive_bytes(self):
            for channel, data in self.remaining:
                return bytes([channel]) + data
            raise WebSocketDisconnect

    async def read_all():
        stream, pieces = ExecStream(Socket()), []
        with pytest.raises(anyio.EndOfStream):
            while True:
                pieces.append(await stream.receive(size))
        return pieces

    pieces = anyio.run(read_all)
    assert all(0 < len(piece) <= size for piece in pieces)
    assert b"".join(pieces) == b"".join(data for channel, data in messages if channel == 1)
