"""The one builder of bubblewrap commands: for local boxes, boxes over SSH, and Chromium."""

from collections.abc import Mapping, Sequence
from typing import Self

import msgspec

from sandbox.boxes.linux.survey import survey
from sandbox.boxes.network.resolver import RESOLV_CONF
from schemas.config import MIB, Mount
from schemas.errors import Unavailable

#: Beside /usr, these are directories on some hosts and links into it on others.
SYSTEM_DIRECTORIES = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")

#: Glob patterns for all that a jail sees of its host. The rest of /etc and /var may hold secrets.
SYSTEM_PATTERNS = (
    "/usr",
    *SYSTEM_DIRECTORIES,
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ssl/openssl.cnf",
    "/etc/ca-certificates/extracted",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/pki/tls/cert.pem",  # OpenSSL's default file on Red Hat's systems
    "/etc/crypto-policies",
    "/etc/fonts",
    "/etc/xdg/openbox",
    "/etc/manpath.config",
    "/etc/java*",
    "/etc/maven/m2.conf",  # not the whole folder: settings.xml holds passwords
    "/etc/maven/logging",
    "/etc/nginx/mime.types",
    "/etc/ImageMagick-*",
    "/etc/php/*/cli/conf.d",  # links that load PHP's extensions
    "/etc/php/*/mods-available",
    "/etc/R/Renviron",
    "/etc/R/ldpaths",
    "/etc/R/Makeconf",
    "/etc/texmf",
    "/var/lib/texmf",
    "/etc/matplotlibrc",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/protocols",
    "/etc/services",
    "/var/cache/fontconfig",  # without it, every box scans every font anew
    "/sys/devices/system/cpu",  # where lscpu and numerical libraries count cores and caches
)

#: Empty directories that programs expect, the last three because Debian builds them in.
STANDARD_DIRECTORIES = (
    "/etc",
    "/var/tmp",
    "/run/lock",
    "/run/postgresql",
    "/var/log/nginx",
    "/var/lib/nginx",
)
_STANDARD_LINKS = {"/var/run": "../run", "/var/lock": "../run/lock"}

#: What the supervisor writes, so that users and hosts have names.
IDENTITY_FILES = {
    "/etc/passwd": (
        "root:x:0:0:root:/root:/bin/bash\n"
        "agent:x:1000:1000:agent:/home/agent:/bin/bash\n"  # git takes the author's name from here
        "nobody:x:65534:65534::/:/bin/false\n"
    ),
    "/etc/group": "root:x:0:\nagent:x:1000:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost box\n::1 localhost\n",
    "/etc/resolv.conf": RESOLV_CONF,
}
IDENTITY_ENV = {"USER": "agent", "LOGNAME": "agent"}

#: /dev/shm is a tmpfs of its own, this many times smaller than `Jail.tmpfs_mb`.
SHARED_MEMORY_SHARE = 4


class HostFacts(msgspec.Struct, frozen=True):
    """What `survey` found on the machine where jails are to run."""

    #: The paths that match SYSTEM_PATTERNS, and the targets of those that are symbolic links.
    paths: list[str]
    links: dict[str, str]
    bwrap: str | None
    is_root: bool
    #: The user and group ids of the user who was asked about, if there is one.
    user_ids: tuple[int, int] | None
    kernel: tuple[int, int]
    machine: str
    memory_mb: int
    temp_directory: str

    @classmethod
    def local(cls, user: str) -> Self:
        """Survey this machine, and look up the user that root would run jails as. This blocks."""
        return msgspec.convert(survey(list(SYSTEM_PATTERNS), user), cls)

    @property
    def bound_paths(self) -> list[str]:
        """The paths that a jail mounts. The others are links into /usr, which it makes anew."""
        return [
            path for path in self.paths if not (path in SYSTEM_DIRECTORIES and path in self.links)
        ]

    def require_bwrap(self) -> str:
        if not self.bwrap:
            raise Unavailable("bwrap is not installed. Install the system package bubblewrap.")
        return self.bwrap

    def unprivileged_ids(self, setting: str) -> tuple[int, int] | None:
        """The ids to change to before a jail starts, or None if we are not root there.

        Args:
            setting: Where the configuration names the user, for the error if that one won't do.
        """
        if not self.is_root:
            return None
        if self.user_ids is None or self.user_ids[0] == 0:
            raise Unavailable(f"{setting} must name a user other than root.")
        return self.user_ids


class Jail(msgspec.Struct, frozen=True, kw_only=True):
    """A command in new namespaces, with no network, over the host's read-only system directories.

    It only describes: a `Launcher` or an SSH host's watchdog runs it, as a user other than root.
    """

    host: HostFacts
    command: Sequence[str]
    #: Whether the command is process 1. It must then reap orphans.
    is_init: bool = True
    hostname: str = "box"
    #: The user and group ids that the command sees itself as having.
    user: tuple[int, int] = (1000, 1000)
    #: Python would otherwise set LC_CTYPE, for all its children to inherit.
    env: Mapping[str, str] = msgspec.field(default_factory=lambda: {"LANG": "C.UTF-8"})
    #: The host's directory that holds all that the jail writes. Without one, a tmpfs does.
    root: str | None = None
    #: The size of that tmpfs, of which /dev/shm gets a share in any case. None sets no limit.
    tmpfs_mb: int | None = None
    #: More directories that are a tmpfs of their own, and their sizes in MB.
    tmpfs_mounts: Mapping[str, int] = {}
    mounts: Sequence[Mount] = ()
    #: Paths in the jail: files to make unreadable, and directories to show as empty.
    hidden_files: Sequence[str] = ()
    hidden_directories: Sequence[str] = ()
    #: Options for bash's `ulimit`, such as "-u 100". Where the host's limit is lower, that stays.
    ulimits: Sequence[str] = ()
    #: A descriptor from which bubblewrap reads a system call filter.
    seccomp_fd: int | None = None

    @property
    def standard_links(self) -> dict[str, str]:
        """The links that programs expect, by path, except where a mount is to be."""
        taken = {mount.target or mount.source for mount in self.mounts}
        return {path: to for path, to in _STANDARD_LINKS.items() if path not in taken}

    def argv(self) -> list[str]:
        """The bubblewrap command. Raises Unavailable if the host has no bubblewrap."""
        argv = [self.host.require_bwrap(), "--unshare-all", "--unshare-user", "--die-with-parent"]
        argv += ["--new-session", "--hostname", self.hostname, "--chdir", "/"]
        argv += ["--uid", str(self.user[0]), "--gid", str(self.user[1])]
        if self.is_init:
            argv += ["--as-pid-1"]
        if self.seccomp_fd is not None:
            argv += ["--seccomp", str(self.seccomp_fd)]
        for name, value in self.env.items():
            argv += ["--setenv", name, value]
        argv += [*self._file_system(), "--"]
        if self.ulimits:  # set inside, where the kernel counts this jail's processes alone
            script = "".join(f"ulimit {options} 2>/dev/null; " for options in self.ulimits)
            argv += ["bash", "--norc", "-c", script + 'exec "$@"', "bash"]
        return [*argv, *self.command]

    def _file_system(self) -> list[str]:
        """The options that make mounts. Each covers what the earlier ones put at its path."""
        argv = ["--bind", self.root, "/"] if self.root else _tmpfs("/", self.tmpfs_mb)
        argv += ["--proc", "/proc", "--dev", "/dev"]
        argv += _tmpfs("/dev/shm", self.tmpfs_mb and self.tmpfs_mb / SHARED_MEMORY_SHARE)
        argv += ["--remount-ro", "/dev", "--perms", "1777", "--dir", "/tmp"]
        for path in STANDARD_DIRECTORIES:
            argv += ["--dir", path]
        for path, destination in self.standard_links.items():
            argv += ["--symlink", destination, path]
        for path, size_mb in self.tmpfs_mounts.items():
            argv += _tmpfs(path, size_mb)
        bound = self.host.bound_paths
        for path in self.host.paths:
            argv += (
                ["--ro-bind", path, path]
                if path in bound
                else ["--symlink", self.host.links[path], path]
            )
        for mount in self.mounts:
            kind = "--bind" if mount.writable else "--ro-bind"
            argv += [kind, mount.source, mount.target or mount.source]
        for path in self.hidden_files:
            argv += ["--ro-bind", "/dev/null", path]
        for path in self.hidden_directories:
            argv += ["--tmpfs", path, "--remount-ro", path]
        return argv


def _tmpfs(path: str, size_mb: float | None) -> list[str]:
    size = ["--size", str(int(size_mb * MIB))] if size_mb else []
    return [*size, "--tmpfs", path]
