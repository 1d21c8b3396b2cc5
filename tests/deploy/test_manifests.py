"""deploy/kubernetes, running on a real node.

No registry is in reach, so its pods take Python, nginx and Towline from this machine's disk.
"""

import json
import sys

import pytest
from websockets import InvalidStatus

from tests.deploy.routing import RoutingSuite, front_door, session_on_each_replica
from tests.harness import ROOT, TOKEN, alive, wait_for
from tests.rigs import needs
from tests.rigs.kubernetes.dns import cluster_dns
from tests.rigs.kubernetes.images import IMAGE
from tests.sandbox.providers.suite import processes_with, start_daemons

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300, func_only=True)]

OURS, BOXES = "--namespace=towline", "--namespace=towline-boxes"


@pytest.fixture(scope="module")
def shipped(cluster):
    """The manifests, unchanged, once the API server has accepted them."""
    objects = cluster.render(ROOT / "deploy/kubernetes")
    cluster.apply(*(each for each in objects if each["kind"] == "Namespace"))
    # A workload that breaks the Pod Security Standard of its namespace draws only a warning.
    options = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    cluster.kubectl("apply", *options, "--kustomize", ROOT / "deploy/kubernetes")
    return objects


@pytest.fixture(scope="module")
def front(cluster, shipped):
    needs.program("nginx", "nginx-light")
    for each in shipped:
        use_this_machine(each)
    with cluster_dns(cluster):
        cluster.apply(*shipped)
        cluster.kubectl(
            "create", "secret", "generic", "towline", OURS, f"--from-literal=TOWLINE_TOKEN={TOKEN}"
        )
        wait_for(lambda: count_ready(cluster) == 4, 240)
        addresses = {name: pod["status"]["podIP"] for name, pod in pods(cluster, OURS).items()}
        cluster.filter_pods(f"ip saddr != {{ {', '.join(addresses.values())} }} drop")
        front = front_door(f"{addresses[min(addresses)]}:8765")  # a router
        wait_for(lambda: all(front.get(f"/readyz?replica=towline-{n}")[0] == 200 for n in (0, 1)))
        wait_for(lambda: front.get("/readyz")[0] == 200)
        yield front


def use_this_machine(each):
    if (each["kind"], each["metadata"]["name"]) == ("Namespace", "towline"):
        each["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "privileged"}
    if "config.json" in each.get("data", {}):
        config = json.loads(each["data"]["config.json"])
        config["box"]["providers"]["kubernetes"]["image"] = IMAGE
        config["server"]["preview_url"] = "http://*.previews.example:8765"
        each["data"]["config.json"] = json.dumps(config)
    if each["kind"] in ("StatefulSet", "Deployment"):
        spec = each["spec"]["template"]["spec"]
        [container] = spec["containers"]
        container["image"] = IMAGE
        if container["name"] == "gateway":
            container["command"] = [sys.executable, "-m", "gateway"]
            container["env"] += [
                {"name": "PYTHONPATH", "value": str(ROOT)},
                {"name": "HOME", "value": "/home/towline"},
            ]
        # The image's /root is closed to the pod's user, and some of these paths may be in it.
        spec["volumes"].append({"name": "root", "emptyDir": {}})
        container["volumeMounts"].append({"name": "root", "mountPath": "/root"})
        for number, path in enumerate({"/usr", sys.base_prefix, sys.prefix, str(ROOT)}):
            name = f"host-{number}"
            spec["volumes"].append({"name": name, "hostPath": {"path": path}})
            container["volumeMounts"].append({"name": name, "mountPath": path, "readOnly": True})


def pods(cluster, namespace):
    return {pod["metadata"]["name"]: pod for pod in cluster.get("pods", namespace)["items"]}


def count_ready(cluster):
    ready = 0
    for name, pod in pods(cluster, OURS).items():
        for container in pod["status"].get("containerStatuses", ()):
            assert not container["restartCount"], (
                f"{container}\n{cluster.kubectl('logs', OURS, name)}"
            )
            ready += container["ready"]
    return ready


class TestRouter(RoutingSuite):
    pass


def test_the_network_policy_selects_every_box_and_allows_nothing(cluster, front):
    [policy] = cluster.get("networkpolicies", BOXES)["items"]
    assert policy["spec"] == {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}


@pytest.mark.parametrize(("name", "status"), [("router", 404), ("towline-7", 502)])
def test_the_router_goes_to_nothing_but_replicas(front, name, status):
    with pytest.raises(InvalidStatus) as refused:
        front.connect(f"replica={name}")
    assert refused.value.response.status_code == status


def test_a_killed_replica_takes_only_its_own_boxes_and_comes_back(cluster, front):
    wait_for(lambda: not pods(cluster, BOXES))
    with session_on_each_replica(front) as clients:
        spared = start_daemons(clients["towline-1"])
        kept = set(pods(cluster, BOXES))
        doomed = processes_with(start_daemons(clients["towline-0"]))
        assert len(doomed) == 3

        [gateway] = [
            process
            for process in cluster.processes()
            if "serve" in process.cmdline() and process.environ().get("POD_NAME") == "towline-0"
        ]
        gateway.kill()

        wait_for(lambda: not alive(doomed))
        wait_for(lambda: set(pods(cluster, BOXES)) == kept, 120)
        assert len(processes_with(spared)) == 3
        assert clients["towline-1"].sh("echo here") == "here\n"
    wait_for(lambda: front.get("/readyz?replica=towline-0")[0] == 200)
    with front.connect("replica=towline-0") as client:
        assert client.sh("echo back") == "back\n"


def test_a_deleted_replica_finishes_its_calls_and_deletes_its_boxes(cluster, front):
    with front.connect("replica=towline-1") as client:
        client.sh("true")
        call = client.start("bash:run", command="echo begun; sleep 8; echo done")
        client.next_event(call)
        cluster.kubectl("scale", OURS, "statefulset/towline", "--replicas=1")
        wait_for(lambda: front.get("/readyz?replica=towline-1")[0] == 503)
        with front.connect() as newcomer:
            assert newcomer.call("session:info")["replica"] == "towline-0"
        assert client.finish(call)["stdout"] == "begun\ndone\n"
        wait_for(lambda: not pods(cluster, BOXES))
