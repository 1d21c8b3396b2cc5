"""A pod's process 1. It takes the gateway's stream from `pass_stdio`, and becomes the supervisor.

Attaching to this process would be simpler, but the node would then log all that the box sends.
"""

import array
import os
import resource
import socket
import sys
import time

SECONDS_FOR_A_POLICY_TO_APPLY = 5


def network_problem() -> str:
    """Why the pod can't be trusted to have no network, or "" if it can.

    The test is whether it reaches the cluster's API, the one address that every pod is told of.
    """
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    give_up = time.monotonic() + SECONDS_FOR_A_POLICY_TO_APPLY
    while time.monotonic() < give_up:
        try:
            socket.create_connection((host, port), timeout=0.25).close()
        except socket.gaierror:
            return (
                f"its NetworkPolicy can't be checked, as its pod has no DNS to look up {host}. "
                "Add that name to the pod template's hostAliases, or turn off "
                "box.providers.kubernetes.require_network_policy."
            )
        except OSError:
            return ""
        time.sleep(0.25)
    return (
        "its pod can reach the cluster's network, and so get round box.network. Apply the "
        "NetworkPolicy of deploy/kubernetes/boxes.yaml, with a network plugin that enforces it."
    )


def main(pod_name: str, timeout: str, processes: str, network: str, *supervisor: str) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + pod_name)
        listener.listen()
        problem = network == "closed" and network_problem()
        listener.settimeout(float(timeout))  # a pod whose gateway has died by now ends here
        with listener.accept()[0] as sender:
            descriptors = sender.recvmsg(1, socket.CMSG_SPACE(3 * 4))[1][0][2]
    for standard, descriptor in enumerate(array.array("i", descriptors)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    if problem:
        sys.exit(problem)
    ceiling = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if int(processes) and not 0 <= ceiling < int(processes):
        resource.setrlimit(resource.RLIMIT_NPROC, (int(processes), int(processes)))
    os.execvp(supervisor[0], supervisor)


if __name__ == "__main__":
    main(*sys.argv[1:])
