"""A real nginx on loopback, that keeps all of its files in one directory."""

from contextlib import contextmanager

from tests.rigs import needs
from tests.rigs.daemon import daemon

_MAIN = """
daemon off;
master_process off;
pid {directory}/nginx.pid;
error_log stderr notice;
events {{}}
http {{
    access_log off;
    {temporary}
    include {directory}/site.conf;
}}
"""


@contextmanager
def nginx(directory, site):
    """Serve `site`, the contents of an `http` block."""
    program = needs.program("nginx", "nginx-light")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temporary = " ".join(f"{kind}_temp_path {directory}/{kind};" for kind in kinds)
    (directory / "site.conf").write_text(site)
    (directory / "nginx.conf").write_text(_MAIN.format(directory=directory, temporary=temporary))
    command = [program, "-e", "stderr", "-c", directory / "nginx.conf"]
    # It prints its limits once it listens.
    with daemon(command, directory / "nginx.log", ready="getrlimit") as process:
        yield process
