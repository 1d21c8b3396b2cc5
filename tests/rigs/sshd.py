"""A private OpenSSH server on loopback that lets in the current user, with one fresh key."""

import getpass
import os
import select
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.rigs import needs
from tests.rigs.daemon import daemon, free_port
from tests.rigs.rootfs import run


@dataclass
class Sshd:
    directory: Path
    port: int
    pid: int

    @property
    def logins(self):
        return (self.directory / "sshd.log").read_text().count("Accepted publickey")

    @property
    def target(self):
        """The settings of a `sandbox.net.ssh.SshTarget` that reaches this server."""
        return {
            "host": "127.0.0.1",
            "port": self.port,
            "user": getpass.getuser(),
            "key": str(self.directory / "client_key"),
            "known_hosts": str(self.directory / "known_hosts"),
            "ssh_config": os.devnull,
        }


def make_key(path, passphrase=""):
    """Write a key pair and return its public half."""
    keygen = needs.program("ssh-keygen", "openssh-client")
    run(keygen, "-q", "-t", "ed25519", "-N", passphrase, "-C", "", "-f", path)
    return Path(f"{path}.pub").read_text()


@contextmanager
def sshd(directory):
    """Run a server whose keys, log and home directory are in `directory`."""
    program = needs.program("sshd", "openssh-server")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # its empty chroot, normally made at boot
    port = free_port()
    (directory / "home").mkdir(parents=True)
    (directory / "authorized_keys").write_text(make_key(directory / "client_key"))
    # Without a port, the entry also holds for a relay in front of the server.
    (directory / "known_hosts").write_text(f"127.0.0.1 {make_key(directory / 'host_key')}")
    (directory / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {directory}/host_key
        AuthorizedKeysFile {directory}/authorized_keys
        AuthenticationMethods publickey
        PidFile none
        StrictModes no
        # Keeps the developer's own shell start-up files out of it.
        SetEnv HOME={directory}/home
    """)
    command = [program, "-D", "-e", "-f", directory / "sshd_config"]
    with daemon(command, directory / "sshd.log", ready="Server listening") as process:
        yield Sshd(directory, port, process.pid)


@contextmanager
def cable(port):
    """Relay one connection. Yield the port, and an event that halts it but closes nothing."""
    cut = threading.Event()

    def relay():
        near = sockets.enter_context(listener.accept()[0])
        far = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
        with suppress(OSError):
            while not cut.is_set():
                for source in select.select([near, far], [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    (far if source is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as sockets:
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield listener.getsockname()[1], cut
        cut.set()
        thread.join()
