"""Fresh keys for one machine, handed over on a disk that cloud-init reads as "NoCloud"."""

import json
import os
from pathlib import Path

from sandbox.net.ssh import SshTarget

#: cloud-init looks for a filesystem with this label.
LABEL = "cidata"


def write_seed(directory: Path, port: int) -> SshTarget:
    """Write the disk's files to `directory`/seed, and return how to log in. Blocks."""
    import asyncssh

    host_key, client_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    host_public = host_key.export_public_key().decode()
    user_data = {
        "ssh_keys": {
            "ed25519_private": host_key.export_private_key().decode(),
            "ed25519_public": host_public,
        },
        "users": [
            {"name": "root", "ssh_authorized_keys": [client_key.export_public_key().decode()]}
        ],
        "disable_root": False,
        # Its port is open to every user of this host.
        "ssh_pwauth": False,
        "manage_etc_hosts": "localhost",
        "locale": False,
    }
    seed = directory / "seed"
    seed.mkdir()
    # Both are read as YAML, of which JSON is a part.
    (seed / "user-data").write_text(f"#cloud-config\n{json.dumps(user_data)}\n")
    (seed / "meta-data").write_text(
        json.dumps({"instance-id": directory.name, "local-hostname": "box"})
    )
    client_key.write_private_key(directory / "key")
    (directory / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_public}")
    return SshTarget(
        host="127.0.0.1",
        port=port,
        user="root",
        key=str(directory / "key"),
        known_hosts=str(directory / "known_hosts"),
        ssh_config=os.devnull,
    )
