#!/bin/bash
# Process 1 of a one-node cluster. It runs in new network, mount, process, cgroup and UTS
# namespaces, in the directory that configuration.py has filled.
set -eu

ip link set lo up
ip link add node type bridge
ip link set node up
ip address add 10.200.0.1/24 dev node
# The address of the `kubernetes` Service. Holding it saves us kube-proxy.
ip address add 10.96.0.1/32 dev node

for private in /run /var/lib /var/log; do mount -t tmpfs private $private; done
while read -r ours hierarchy; do mount --bind "$ours" "$hierarchy"; done < cgroups
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    # In cgroup v2, a group that hands out controllers may hold no process itself.
    mkdir /sys/fs/cgroup/node
    for pid in $(< /sys/fs/cgroup/cgroup.procs); do echo "$pid" > /sys/fs/cgroup/node/cgroup.procs || true; done
fi

# The kubelet would set these for the whole machine. It finds them set.
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

etcd --data-dir /run/etcd &> etcd.log &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port=443 \
    --advertise-address=10.200.0.1 --service-cluster-ip-range=10.96.0.0/24 \
    --tls-cert-file=server.pem --tls-private-key-file=server.pem \
    --token-auth-file=tokens.csv --authorization-mode=RBAC \
    --service-account-issuer=https://10.96.0.1 \
    --service-account-key-file=server.pem --service-account-signing-key-file=server.pem \
    --kubelet-preferred-address-types=InternalIP &> kube-apiserver.log &
containerd --config containerd.toml &> containerd.log &
until ctr version &> /dev/null; do sleep 0.2; done
ctr --namespace k8s.io images import images.tar
until kubectl --kubeconfig=admin.json get --raw /readyz &> /dev/null; do sleep 1; done

control=(--kubeconfig=admin.json --leader-elect=false --secure-port=0)
kube-scheduler "${control[@]}" &> kube-scheduler.log &
kube-controller-manager "${control[@]}" --root-ca-file=authority.pem &> kube-controller-manager.log &
kubelet --kubeconfig=admin.json --config=kubelet.json --root-dir="$PWD/kubelet" \
    --hostname-override=node --node-ip=10.200.0.1 &> kubelet.log &
echo "The node has started"
wait
