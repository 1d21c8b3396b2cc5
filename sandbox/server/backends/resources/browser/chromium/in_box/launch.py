"""The first program in Chromium's jail. It sends the gateway two descriptors, and runs Chromium.

They are a listening socket in the jail's network, on which the gateway serves its proxy, and the
directory of downloads. Neither has a name on the host, so no other program there can reach them.
"""

import array
import os
import socket
import sys

if __name__ == "__main__":
    socket_path, downloads, *command = sys.argv[1:]

    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen(1024)
    descriptors = array.array("i", [listener.fileno(), os.open(downloads, os.O_DIRECTORY)])
    with socket.socket(socket.AF_UNIX) as gateway:
        gateway.connect(socket_path)
        gateway.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])

    # With NetworkServiceInProcess2 below, these save three processes and a third of the memory.
    # Headless Chromium on Linux runs none of the three in a sandbox anyway.
    command += ["--in-process-gpu", "--no-unsandboxed-zygote"]
    # Chromium heeds only one of each list of features, so ours are added to Playwright's.
    features = {
        # It rebuilds a tab's frame and compositor for each page, which slows navigation.
        "--disable-features": ",RenderDocument",
        # Waiting for frame acks makes a screenshot miss a tick of the frame clock.
        "--enable-features": ",NoCompositorFrameAcks,NetworkServiceInProcess2",
    }
    command = [argument + features.get(argument.partition("=")[0], "") for argument in command]
    os.execv(command[0], command)
