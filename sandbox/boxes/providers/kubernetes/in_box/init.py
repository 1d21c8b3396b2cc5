"""Process 1: take the gateway's stream from `pass_stdio`, and become the supervisor.

Attaching to this process would be simpler, but the node would then log all that the box sends.
"""

import array
import os
import resource
import socket
import sys
import time

SECONDS_FOR_A_POLICY_TO_APPLY = 5


def has_a_route_out() -> bool:
    """Whether we reach the cluster's own API, the one address that every pod is told of."""
    api = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    give_up = time.monotonic() + SECONDS_FOR_A_POLICY_TO_APPLY
    while time.monotonic() < give_up:
        try:
            socket.create_connection(api, timeout=0.25).close()
        except OSError:
            return False
        time.sleep(0.25)
    return True


name, timeout, processes, network, *supervisor = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as listener:
    listener.bind("\0" + name)
    listener.listen()
    exposed = network == "closed" and has_a_route_out()
    listener.settimeout(float(timeout))  # a pod whose gateway has died by now ends here
    with listener.accept()[0] as sender:
        descriptors = sender.recvmsg(1, socket.CMSG_SPACE(3 * 4))[1][0][2]
for standard, descriptor in enumerate(array.array("i", descriptors)):
    os.dup2(descriptor, standard)
    os.close(descriptor)
if exposed:
    sys.exit(
        "its pod can reach the cluster's network, and so get round box.network. Apply the "
        "NetworkPolicy of deploy/kubernetes/boxes.yaml, with a network plugin that enforces it."
    )
ceiling = resource.getrlimit(resource.RLIMIT_NPROC)[1]
if int(processes) and not 0 <= ceiling < int(processes):
    resource.setrlimit(resource.RLIMIT_NPROC, (int(processes), int(processes)))
os.execvp(supervisor[0], supervisor)
