"""The zip archive of XML parts that an Office or OpenDocument file is."""

import io
import posixpath
import zipfile
from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from sandbox.content.documents.document import one_line
from schemas.errors import OverLimit

MAX_UNPACKED_BYTES = 512 * 2**20


class Package(zipfile.ZipFile):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.names = set(self.namelist())
        if sum(part.file_size for part in self.infolist()) > MAX_UNPACKED_BYTES:
            raise OverLimit(
                f"Unpacked, the document is over the limit of {MAX_UNPACKED_BYTES >> 20} MiB."
            )

    def xml(self, name: str) -> Element:
        """A part's root. Expat loads no external entity, and refuses those that multiply."""
        return ElementTree.fromstring(self.read(name))

    def read_if_present(self, name: str) -> bytes:
        return self.read(name) if name in self.names else b""

    def related(self, name: str) -> dict[str, str]:
        """The parts that an Office part refers to, by the ids that it uses for them."""
        folder, file = posixpath.split(name)
        if (listing := posixpath.join(folder, "_rels", f"{file}.rels")) not in self.names:
            return {}
        targets = {each.get("Id", ""): each.get("Target", "") for each in self.xml(listing)}
        paths = {id: posixpath.normpath(posixpath.join(folder, to)) for id, to in targets.items()}
        return {id: part for id, path in paths.items() if (part := path.lstrip("/")) in self.names}

    def title(self) -> str:
        for name in self.names & {"docProps/core.xml", "meta.xml"}:
            return one_line(self.xml(name).findtext(".//{*}title", ""))
        return ""

    def with_parts(self, parts: dict[str, bytes]) -> bytes:
        """The file with some parts replaced."""
        return zipped({name: parts.get(name) or self.read(name) for name in self.namelist()})


def zipped(parts: Mapping[str, str | bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()
