"""Writing a checkpoint's files, and its image's, as an OCI archive. The copier runs this."""

from __future__ import annotations

import errno
import hashlib
import io
import json
import os
import shutil
import tarfile

from .archive import Unpacker
from .changes import SIZE, Scan
from .layers import merge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MEDIA = "application/vnd.oci.image"
_READ_BYTES = 1024 * 1024


def write_image(
    target: str,
    work: str,
    *,
    layers: list[str],
    archives: list[str],
    overlay: str,
    offset: int,
    owner: int | None,
    config: dict[str, Any],
) -> None:
    """Write an image of one layer.

    Args:
        work: An empty directory to work in.
        layers: The lowest first. The `archives` go on top.
        offset: How an image's id 0 is stored.
        owner: Who gets all files, in place of their stored owners.
        config: The image's configuration, less its layers.
    """
    root, layer = f"{work}/root", f"{work}/layer.tar"
    if layers:
        merge(layers, root, overlay, shutil.disk_usage(work).free, alone=True)
    else:
        os.mkdir(root)
    unpacker = Unpacker(root)
    for archive in archives:
        with open(archive, "rb") as file:
            while data := file.read(_READ_BYTES):
                unpacker.feed(data)
    unpacker.finish()
    _write_layer(root, layer, offset, owner)

    with tarfile.open(target, "w") as image:

        def add(name: str, content: io.BufferedIOBase, size: int) -> None:
            entry = tarfile.TarInfo(name)
            entry.size = size
            image.addfile(entry, content)

        def add_blob(kind: str, content: io.BufferedIOBase) -> dict[str, Any]:
            digest = hashlib.sha256()
            while data := content.read(_READ_BYTES):
                digest.update(data)
            size = content.tell()
            content.seek(0)
            add(f"blobs/sha256/{digest.hexdigest()}", content, size)
            media_type = f"{_MEDIA}.{kind}"
            return {"mediaType": media_type, "digest": f"sha256:{digest.hexdigest()}", "size": size}

        with open(layer, "rb") as file:
            files = add_blob("layer.v1.tar", file)
        config["rootfs"] = {"type": "layers", "diff_ids": [files["digest"]]}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_MEDIA}.manifest.v1+json",
            "config": add_blob("config.v1+json", _json(config)),
            "layers": [files],
        }
        index = {"schemaVersion": 2, "manifests": [add_blob("manifest.v1+json", _json(manifest))]}
        for name, value in ("index.json", index), ("oci-layout", {"imageLayoutVersion": "1.0.0"}):
            add(name, content := _json(value), len(content.getvalue()))


def _json(value: object) -> io.BytesIO:
    return io.BytesIO(json.dumps(value).encode())


def _write_layer(root: str, layer: str, offset: int, owner: int | None) -> None:
    directories = Scan().add(root).directories
    # An image has no sparse files, so their holes are written out.
    size = sum(entry[SIZE] for entries in directories.values() for entry in entries.values())
    if 2 * size > shutil.disk_usage(root).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def as_in_the_box(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uname = entry.gname = ""
        entry.uid, entry.gid = (
            owner or (stored - offset if stored >= offset else stored)
            for stored in (entry.uid, entry.gid)
        )
        path = f"{root}/{entry.name}"
        attributes = {}
        for name in os.listxattr(path, follow_symlinks=False):
            value = os.getxattr(path, name, follow_symlinks=False)
            if name == "security.capability":  # as revision 2, which names no namespace's root
                value = value[:3] + b"\2" + value[4:20]
            attributes[f"SCHILY.xattr.{name}"] = value.decode(errors="surrogateescape")
        entry.pax_headers = attributes
        return entry

    with tarfile.open(layer, "w", format=tarfile.PAX_FORMAT) as tar:
        for path, entries in directories.items():
            for name in ("/".join((*path, each)) for each in sorted(entries)):
                tar.add(f"{root}/{name}", name, recursive=False, filter=as_in_the_box)
