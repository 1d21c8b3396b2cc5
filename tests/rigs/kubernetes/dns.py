"""Names for headless Services, served by dnsmasq in place of CoreDNS."""

import signal
import threading
from contextlib import contextmanager

from tests.rigs import needs
from tests.rigs.daemon import daemon
from tests.rigs.kubernetes.configuration import NODE_ADDRESS


@contextmanager
def cluster_dns(cluster):
    """Use it in the node's network. It follows the cluster's own EndpointSlices."""
    hosts = cluster.directory / "hosts"
    hosts.write_text(_records(cluster))
    command = [
        needs.program("dnsmasq", "dnsmasq-base"),
        *("--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"),
        *(f"--listen-address={NODE_ADDRESS}", "--bind-interfaces", f"--addn-hosts={hosts}"),
    ]
    stopping = threading.Event()

    def follow():
        while not stopping.wait(1):
            hosts.write_text(_records(cluster))
            server.send_signal(signal.SIGHUP)

    with daemon(command, cluster.directory / "dnsmasq.log", ready="started") as server:
        follower = threading.Thread(target=follow)
        follower.start()
        try:
            yield
        finally:
            stopping.set()
            follower.join()


def _records(cluster):
    lines = [f"{NODE_ADDRESS} kube-dns.kube-system.svc.cluster.local"]
    slices = cluster.get("endpointslices", "-A", "--selector=service.kubernetes.io/headless")
    for each in slices["items"]:
        metadata = each["metadata"]
        service = metadata["labels"]["kubernetes.io/service-name"]
        domain = f"{service}.{metadata['namespace']}.svc.cluster.local"
        for endpoint in each.get("endpoints") or ():
            names = [
                domain,
                *([f"{endpoint['hostname']}.{domain}"] if "hostname" in endpoint else []),
            ]
            if endpoint["conditions"]["ready"]:
                lines += [f"{endpoint['addresses'][0]} {name}" for name in names]
    return "\n".join(lines) + "\n"
