"""The bubblewrap command line: what a box sees of its host. Builds text and does no I/O."""

from collections.abc import Iterable, Mapping

from sandbox.boxes.bundle import SUPERVISOR_ARGV
from schemas.config import Mount

#: Beside /usr, these are directories on some hosts and links into it on others.
SYSTEM_DIRECTORIES = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")

#: Glob patterns for what programs need of /etc and /var. The rest of them may hold secrets.
ETC_PATTERNS = (
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/openssl.cnf",
    "/etc/ca-certificates/extracted",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/crypto-policies",
    "/etc/fonts",
    "/etc/xdg/openbox",
    "/etc/java*",
    "/etc/matplotlibrc",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/protocols",
    "/etc/services",
    "/var/cache/fontconfig",  # without it, every box scans every font anew
)

#: What the supervisor writes, so that the box's user and host have names.
IDENTITY_FILES = {
    "/etc/passwd": "agent:x:1000:1000::/home/agent:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": "agent:x:1000:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost box\n::1 localhost\n",
}
IDENTITY_ENV = {"USER": "agent", "LOGNAME": "agent"}

#: /dev/shm is a tmpfs of its own, this many times smaller.
SHARED_MEMORY_SHARE = 4


def bubblewrap_command(
    *,
    visible: Iterable[str],
    links: Mapping[str, str],
    mounts: Iterable[Mount],
    hidden: Iterable[str],
    disk_mb: int,
    root: str | None = None,
    hidden_directories: Iterable[str] = (),
    seccomp_fd: int | None = None,
    bwrap: str = "bwrap",
    inner_prefix: Iterable[str] = (),
) -> list[str]:
    """Return the command that runs the supervisor in a new box.

    Args:
        visible: System paths that exist on the host, to show read-only.
        links: Symbolic links to make, and where each points.
        hidden: Paths in the box of files to make unreadable.
        disk_mb: The size of a root that is a tmpfs. /dev/shm gets its share of that in any case.
        root: The host's directory that holds all that the box writes. Without one, a tmpfs does.
        hidden_directories: Paths in the box of directories to show as empty.
        seccomp_fd: A descriptor from which to read a system call filter.
        inner_prefix: A command that runs in the box and becomes the supervisor.
    """
    size = disk_mb * 1024 * 1024
    command = [bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--as-pid-1"]
    command += ["--new-session", "--uid", "1000", "--gid", "1000", "--hostname", "box"]
    command += ["--bind", root, "/"] if root else ["--size", str(size), "--tmpfs", "/"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    command += ["--size", str(size // SHARED_MEMORY_SHARE), "--tmpfs", "/dev/shm"]
    command += ["--remount-ro", "/dev", "--dir", "/etc", "--dir", "/var/tmp"]
    command += ["--perms", "1777", "--dir", "/tmp"]
    command += ["--setenv", "LANG", "C.UTF-8"]  # or Python would set LC_CTYPE, for all to inherit
    for path in visible:
        command += ["--ro-bind", path, path]
    for path, target in links.items():
        command += ["--symlink", target, path]
    for mount in mounts:
        kind = "--bind" if mount.writable else "--ro-bind"
        command += [kind, mount.source, mount.target or mount.source]
    for path in hidden:
        command += ["--ro-bind", "/dev/null", path]
    for path in hidden_directories:
        command += ["--tmpfs", path, "--remount-ro", path]
    if seccomp_fd is not None:
        command += ["--seccomp", str(seccomp_fd)]
    return [*command, "--", *inner_prefix, *SUPERVISOR_ARGV]
