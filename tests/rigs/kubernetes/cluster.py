"""Starting the cluster, and talking to it as its administrator."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import yaml

from tests.harness import alive, wait_for
from tests.rigs import needs, rootfs
from tests.rigs.daemon import daemon
from tests.rigs.kubernetes.configuration import CNI_PLUGINS, kubeconfig, write_configuration
from tests.rigs.kubernetes.namespaces import network_of, own_cgroups

PACKAGES = ["kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "etcd"]
_JOIN_CGROUPS = 'while read -r ours _; do echo $$ > "$ours/cgroup.procs"; done < cgroups; exec "$@"'
_FIREWALL = """
add table inet pods
flush table inet pods
add chain inet pods input {{ type filter hook input priority 0; }}
add rule inet pods input iifname node ct state new {rule}
"""


class Cluster:
    def __init__(self, directory, programs, pid):
        self.directory, self.pid = directory, pid
        self._kubectl = [
            programs / "kubectl",
            f"--kubeconfig={directory}/admin.json",
            f"--cache-dir={directory}/cache",
        ]

    def kubectl(self, *arguments, stdin="", check=True):
        command = [*self._kubectl, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def render(self, kustomization):
        return list(yaml.safe_load_all(self.kubectl("kustomize", kustomization)))

    def apply(self, *objects):
        everything = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "--filename=-", stdin=json.dumps(everything))

    def kubeconfig_of(self, namespace, account):
        """The path of a kubeconfig with a token of a service account."""
        token = self.kubectl("create", "token", account, f"--namespace={namespace}").strip()
        path = self.directory / f"{namespace}-{account}.json"
        path.write_text(kubeconfig(self.directory, token))
        return str(path)

    def processes(self):
        return alive(psutil.Process(self.pid).children(recursive=True))

    def filter_pods(self, rule):
        """Apply an nftables rule to connections from pods to the node.

        The bridge plugin ignores NetworkPolicies, so this plays the part of one that doesn't.
        """
        command = [needs.program("nft", "nftables"), "--file=-"]
        inside = ["nsenter", f"--target={self.pid}", "--net", *command]
        subprocess.run(inside, input=_FIREWALL.format(rule=rule), text=True, check=True)


@contextmanager
def running_cluster():
    """Yield a ready cluster. Meanwhile this thread is in the node's network, with no way out."""
    needs.root("start a Kubernetes node")
    for program, package in ("containerd",) * 2, ("runc",) * 2, ("ip", "iproute2"):
        needs.program(program, package)
    if not os.path.exists(CNI_PLUGINS):
        needs.lacking("install the Debian package containernetworking-plugins")
    programs = _programs()
    with ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="kube-"))  # short: socket paths are limited
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        write_configuration(directory)
        cgroups = stack.enter_context(own_cgroups(directory.name))
        (directory / "cgroups").write_text("".join(f"{a} {b}\n" for a, b in cgroups.items()))
        command = [
            *("env", "-i", f"--chdir={directory}", f"HOME={directory}"),
            f"PATH={programs}:/usr/sbin:/usr/bin:/sbin:/bin",
            *("sh", "-ec", _JOIN_CGROUPS, "sh"),
            *("unshare", "--net", "--mount", "--pid", "--cgroup", "--uts", "--ipc"),
            *("--mount-proc", "--kill-child", "bash", Path(__file__).with_name("node.sh")),
        ]
        node = stack.enter_context(daemon(command, directory / "log", "has started", timeout=400))
        stack.enter_context(network_of(node.pid))
        cluster = Cluster(directory, programs, node.pid)
        wait_for(lambda: _takes_pods(cluster), 300)
        yield cluster


def _takes_pods(cluster):
    nodes = cluster.get("nodes")["items"]
    return nodes and not nodes[0]["spec"].get("taints")


def _programs():
    """The directory of Kubernetes and etcd."""
    if found := shutil.which("kube-apiserver"):
        return Path(found).parent

    def install(prefix):
        if not shutil.which("micromamba"):
            needs.lacking("put Kubernetes and etcd on PATH, or micromamba to install them with")
        options = "--yes", "--override-channels", "--channel=conda-forge", f"--prefix={prefix}"
        rootfs.run("micromamba", "create", *options, *PACKAGES)

    return rootfs.cached("kubernetes", PACKAGES, install) / "bin"
