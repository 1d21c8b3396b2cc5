"""The files that node.sh starts the cluster from."""

import json
import secrets

import trustme

from tests.rigs.kubernetes import images

API_ADDRESS = "10.96.0.1"
NODE_ADDRESS = "10.200.0.1"
CNI_PLUGINS = "/usr/lib/cni"
#: The handler of a second runtime. It is runc again, with its state in /run/other.
OTHER_RUNTIME = "other"

_CONTAINERD = """
version = 2
root = "{directory}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
stream_idle_timeout = "45s"
cni = {{bin_dir = "{plugins}", conf_dir = "{directory}/cni"}}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = {{runtime_type = "io.containerd.runc.v2"}}
{other} = {{runtime_type = "io.containerd.runc.v2", options = {{Root = "/run/{other}"}}}}
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "node",
            "ipam": {
                "type": "host-local",
                "subnet": "10.200.0.0/24",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "clusterDNS": [NODE_ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"nodefs.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
    "volumeStatsAggPeriod": "5s",
    "volumePluginDir": "/run/volume-plugins",
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
}


def write_configuration(directory):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "authority.pem")
    certificate = authority.issue_cert(API_ADDRESS)
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (directory / "admin.json").write_text(kubeconfig(directory, token))
    (directory / "kubelet.json").write_text(json.dumps(_KUBELET))
    (directory / "containerd.toml").write_text(
        _CONTAINERD.format(
            directory=directory, image=images.IMAGE, plugins=CNI_PLUGINS, other=OTHER_RUNTIME
        )
    )
    (directory / "cni").mkdir()
    (directory / "cni/pods.conflist").write_text(json.dumps(_NETWORK))
    (directory / "images.tar").symlink_to(images.archive())


def kubeconfig(directory, token):
    cluster = {
        "server": f"https://{API_ADDRESS}",
        "certificate-authority": str(directory / "authority.pem"),
    }
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "rig", "cluster": cluster}],
            "users": [{"name": "rig", "user": {"token": token}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
            "current-context": "rig",
        }
    )
