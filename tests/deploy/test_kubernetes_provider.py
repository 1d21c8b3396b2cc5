"""The provider on a real node, with no more rights than the manifests give the gateway."""

import json
import os
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.harness import ROOT, RpcFailure, run_gateway, towline, wait_for
from tests.rigs.kubernetes.configuration import NODE_ADDRESS, OTHER_RUNTIME
from tests.rigs.kubernetes.images import IMAGE, IMAGE_WITHOUT_PYTHON, TASK_IMAGE
from tests.sandbox.providers.suite import ProviderSuite

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300, func_only=True)]

BOXES = "--namespace=towline-boxes"
NOWHERE = {"spec": {"nodeSelector": {"planet": "mars"}}}


@pytest.fixture(scope="module")
def box(cluster):
    """A function that makes the `box` section."""
    # Everything but the workloads, which test_manifests.py runs.
    cluster.apply(
        *(o for o in cluster.render(ROOT / "deploy/kubernetes") if "apps/" not in o["apiVersion"])
    )
    wait_for(lambda: cluster.get("serviceaccounts", BOXES)["items"])
    cluster.filter_pods("drop")
    kubeconfig = cluster.kubeconfig_of("towline", "towline")

    def box(limits=None, **settings):
        settings = {"kubeconfig": kubeconfig, "image": IMAGE} | settings
        providers = {"kubernetes": settings}
        return {"provider": "kubernetes", "providers": providers, "limits": limits or {}}

    return box


@pytest.fixture
def serve(box, tmp_path_factory):
    def serve(**settings):
        config = {"box": box(**settings), "resources": {"bash": {}}}
        return run_gateway(tmp_path_factory.mktemp("gateway"), config)

    return serve


@pytest.fixture
def session(serve, cluster):
    """Opens a session on a new gateway. No pod may outlast the test."""

    @contextmanager
    def session(**settings):
        with serve(**settings) as gateway, gateway.connect() as client:
            yield client
        assert "Traceback" not in gateway.log

    yield session
    wait_for(lambda: not pods(cluster))


def pods(cluster):
    return {pod["metadata"]["name"]: pod for pod in cluster.get("pods", BOXES)["items"]}


def refusal(client):
    return client.error("bash:run", command="true")


@contextmanager
def applied(cluster, *objects):
    cluster.apply(*objects)
    try:
        yield
    finally:
        for each in objects:
            cluster.kubectl("delete", BOXES, each["kind"], each["metadata"]["name"])


def namespaced(kind, name, **members):
    metadata = {"name": name, "namespace": "towline-boxes"}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata} | members


class TestKubernetes(ProviderSuite):
    host_address = NODE_ADDRESS

    @pytest.fixture(scope="class")
    @classmethod
    def box_config(cls, box):
        return box(sweep_interval=1)

    @pytest.fixture
    def places(self, cluster, gateway):
        # `gateway` is the replica that survives, and deletes the record of an ended pod.
        return lambda: set(pods(cluster))


@pytest.mark.parametrize(
    "request_",
    [
        "get secrets --namespace=towline",
        "create pods --namespace=towline",
        "create pods --subresource=exec --namespace=towline",
        "list pods --namespace=default",
        f"get secrets {BOXES}",
        f"delete networkpolicies {BOXES}",
        f"patch pods {BOXES}",
    ],
)
def test_the_account_may_do_no_more(cluster, box, request_):
    account = "--as=system:serviceaccount:towline:towline"
    assert cluster.kubectl("auth", "can-i", account, *request_.split(), check=False) == "no\n"


def test_a_box_is_confined(session, cluster):
    with session() as client:
        status = client.sh("cat /proc/self/status")
        for line in "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2":
            assert line in status
        assert client.sh("whoami; id -gn; stat -c %U /workspace ~") == "agent\n" * 4
        assert client.bash("test -e /run/secrets/kubernetes.io")["exit_code"] == 1
        assert client.sh("echo confidential") == "confidential\n"
        [name] = pods(cluster)
        assert cluster.kubectl("logs", BOXES, name, "--container=box") == ""


def test_memory_and_processes_are_limited_box_by_box(serve):
    limits = {"memory_mb": 200, "processes": 30}
    with serve(limits=limits) as gateway, gateway.connect() as one, gateway.connect() as other:
        for client in one, other:
            client.sh("for _ in {1..18}; do sleep 600 & done")
        threads = "[threading.Timer(1, int).start() for _ in range(18)]"
        assert one.bash(f"python3 -c 'import threading; {threads}'")["limit"] == "processes"
        hog = "python3 -c 'b\"x\" * 300_000_000'"
        if os.path.exists("/sys/fs/cgroup/cgroup.controllers"):  # v2: the whole container goes
            assert "OOMKilled" in one.error("bash:run", command=hog).message
        else:
            assert one.bash(hog)["exit_code"] == 137
        assert other.sh("echo fine") == "fine\n"


def test_a_box_that_overfills_its_disk_is_told_so(session):
    with session(limits={"disk_mb": 5}) as client:
        call = client.start(
            "bash:run", command="head -c 9M /dev/zero > big; sleep 600", timeout=600
        )
        with pytest.raises(RpcFailure, match=r"box was lost: Evicted: .*ephemeral local storage"):
            client.finish(call, 200)


def test_a_deleted_pod_is_told_so(session, cluster):
    with session() as client:
        call = client.start("bash:run", command="echo running; sleep 600")
        client.next_event(call)
        cluster.kubectl("delete", "pod", BOXES, *pods(cluster))
        assert "its pod was deleted" in client.failure(call).message


def test_a_box_that_kills_its_own_stream_is_told_so(session):
    with session() as client:
        failure = client.error("bash:run", command="pkill -9 -x towline-stream; sleep 600")
        assert "its stream to the gateway was cut" in failure.message


def test_an_idle_box_outlasts_the_runtimes_deadline(session):
    with session() as client:
        client.sh("kept=yes; pkill -9 sleep; true")
        time.sleep(55)  # the rig's containerd ends a stream after 45 idle seconds
        assert client.sh("echo $kept") == "yes\n"


def test_a_session_chooses_among_the_images_and_gets_their_files(session):
    with session(images=[TASK_IMAGE]) as client:
        unlisted = client.error("session:open", resource="box", options={"image": "localhost/x"})
        assert unlisted.code == -32005 and TASK_IMAGE in unlisted.message
        client.call("session:open", resource="box", options={"image": TASK_IMAGE})
        assert client.sh("echo done >> task.txt; cat task.txt ~/.settings") == (
            "solve it\ndone\nkept\n"
        )


def test_the_documented_template_and_a_runtime_class_apply(session, cluster):
    page = (ROOT / "docs/kubernetes.md").read_text()
    [example] = [b for b in page.split("```") if b.startswith("json") and "pod_template" in b]
    settings = json.loads(example.removeprefix("json"))["box"]["providers"]["kubernetes"]
    runtime = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": settings["runtime_class"]},
        "handler": OTHER_RUNTIME,
    }
    cluster.kubectl("label", "node", "node", "pool=boxes")
    with (
        applied(cluster, runtime, namespaced("ConfigMap", "fixtures", data={"note": "hello"})),
        session(**settings) as client,
    ):
        assert client.sh("cat /fixtures/note") == "hello"
        [pod] = pods(cluster).values()
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {
            "cpu": "2",
            "memory": "8Gi",
            "ephemeral-storage": "4Gi",
        }
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        assert os.path.exists(f"/proc/{cluster.pid}/root/run/{OTHER_RUNTIME}/k8s.io/{container}")


def test_a_template_may_choose_root_where_the_namespace_allows(session, cluster):
    def enforce(standard):
        label = f"pod-security.kubernetes.io/enforce={standard}"
        cluster.kubectl("label", "namespace", "towline-boxes", "--overwrite", label)

    enforce("baseline")
    root = {"spec": {"securityContext": {"runAsUser": 0, "runAsNonRoot": False}}}
    try:
        with session(pod_template=root) as client:
            client.sh("touch /etc/mine theirs && tar cf a.tar --owner=1000 theirs && tar xf a.tar")
    finally:
        enforce("restricted")


def test_a_template_may_choose_the_user(session):
    with session(pod_template={"spec": {"securityContext": {"runAsUser": 33}}}) as client:
        assert client.sh("touch mine; stat -c %U mine") == "www-data\n"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"image": "localhost:5000/missing:1"}, 'failed to pull and unpack image "localhost:5000'),
        ({"image": "localhost/NOT/valid"}, "InvalidImageName"),
        ({"image": IMAGE_WITHOUT_PYTHON}, '"python3": executable file not found'),
        ({"runtime_class": "absent"}, 'RuntimeClass "absent" not found'),
        ({"pod_template": {"spec": {"nodeSelecter": {}}}}, 'unknown field "spec.nodeSelecter"'),
        ({"pod_template": {"spec": {"hostNetwork": True}}}, "violates PodSecurity"),
        ({"namespace": "default"}, 'cannot create resource "pods"'),
        ({"pod_template": NOWHERE, "schedule_timeout": 3}, "didn't match Pod's node affinity"),
        (
            {
                "pod_template": {
                    "spec": {"volumes": [{"name": "disk", "secret": {"secretName": "x"}}]}
                },
                "start_timeout": 10,
            },
            'FailedMount: MountVolume.SetUp failed for volume "disk" : secret "x" not found',
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pod_that_cannot_start_gives_kubernetes_own_reason(session, settings, reason):
    with session(**settings) as client:
        failure = refusal(client)
    assert failure.code == -32003 and reason in failure.message, failure


def test_a_full_quota_is_a_limit_and_passes(session, cluster):
    with ExitStack() as quota:
        quota.enter_context(
            applied(cluster, namespaced("ResourceQuota", "none", spec={"hard": {"pods": "0"}}))
        )
        wait_for(lambda: cluster.get("quota", "none", BOXES)["status"].get("used"))
        with session() as client:
            failure = refusal(client)
            assert failure.code == -32004 and "exceeded quota: none" in failure.message
            quota.close()
            assert client.sh("echo room") == "room\n"


def test_a_pod_with_a_route_out_is_refused(session, cluster):
    cluster.filter_pods("accept")
    try:
        with session() as client:
            assert "NetworkPolicy" in refusal(client).message
        with session(require_network_policy=False) as client:
            assert client.sh("echo open") == "open\n"
    finally:
        cluster.filter_pods("drop")


def test_a_drop_while_waiting_for_a_node_deletes_the_pod(serve, cluster):
    with serve(pod_template=NOWHERE) as gateway, gateway.connect() as client:
        call = client.start("bash:run", command="true")
        while "Unschedulable" not in client.next_event(call)["data"]["message"]:
            pass
        assert pods(cluster)
        client.drop()
        wait_for(lambda: not pods(cluster))


@pytest.mark.parametrize("template", [{}, NOWHERE], ids=["scheduled", "unschedulable"])
def test_a_pod_whose_gateway_died_before_using_it_is_swept(serve, cluster, template):
    held = {"spec": template.get("spec", {}) | {"schedulingGates": [{"name": "test"}]}}
    with serve(sweep_interval=1) as survivor, survivor.connect() as bystander:
        bystander.sh("true")
        kept = set(pods(cluster))
        with serve(pod_template=held, start_timeout=10) as gateway, gateway.connect() as client:
            client.start("bash:run", command="true")
            [orphan] = wait_for(lambda: set(pods(cluster)) - kept)
            gateway.process.kill()
        cluster.kubectl("patch", "pod", BOXES, orphan, '--patch={"spec":{"schedulingGates":null}}')
        wait_for(lambda: set(pods(cluster)) == kept)
        assert bystander.sh("echo unharmed") == "unharmed\n"


def test_many_boxes_start_and_end_together(serve, cluster):
    with serve() as gateway:
        with ExitStack() as stack:
            clients = [stack.enter_context(gateway.connect()) for _ in range(10)]
            calls = [client.start("bash:run", command="id -u") for client in clients]
            users = {c.finish(call, 200)["stdout"] for c, call in zip(clients, calls, strict=True)}
            assert len(users) == len(pods(cluster)) == 10
        wait_for(lambda: not pods(cluster))


def test_doctor_names_the_cluster(box, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"box": box(), "resources": {"bash": {}}}))
    report = towline(tmp_path, "doctor")
    assert report.returncode == 0 and "namespace towline-boxes" in report.stdout
