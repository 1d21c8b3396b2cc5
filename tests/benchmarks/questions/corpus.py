"""The corpus, which is fetched once for each machine, and the questions. See README.md."""

import csv
import re
import sys
import tempfile
import unicodedata
import zipfile
from pathlib import Path
from typing import NamedTuple

from tests.rigs.rootfs import cached, run

DEBIAN = [
    "bzip2-doc=1.0.8-5",
    "debian-faq=11.1",
    "debian-history=2.28",
    "maint-guide=1.2.53",
    "r-doc-pdf=4.2.2.20221110-2",
]
PYPI = [
    "cachetools==5.5.0",
    "humanize==4.11.0",
    "python-dotenv==1.0.1",
    "rich==13.9.4",
    "tabulate==0.9.0",
    "tenacity==9.0.0",
    "vega_datasets==0.9.0",
]
#: The corpus's folders, and what each takes from those packages.
FOLDERS = {
    "faq": ["usr/share/doc/debian/FAQ/*.en.html"],
    "maint-guide": ["usr/share/doc/maint-guide/html/*.en.html"],
    "history": ["usr/share/doc/debian-history/docs/*.en.html"],
    "bzip2": ["usr/share/doc/bzip2/manual.html"],
    "r": ["usr/share/R/doc/manual/R-data.pdf", "usr/share/R/doc/manual/R-FAQ.pdf"],
    **{name: [f"{name}/*.py"] for name in ("cachetools", "dotenv", "humanize", "tenacity")},
    **{name: [f"{name}-*/METADATA"] for name in ("python_dotenv", "rich", "tabulate")},
    "data": [
        f"vega_datasets/_data/{name}.csv"
        for name in ("airports", "iowa-electricity", "us-employment")
    ],
}
CSV_LINES = 150


class Question(NamedTuple):
    file: str
    text: str
    answer: str

    def is_answered_by(self, id, passage):
        """Whether a passage is from the right file and has the answer's letters and digits."""
        return id.partition("#")[0] == self.file and _letters(self.answer) in _letters(passage)


def questions(name):
    with open(Path(__file__).with_name(f"{name}.tsv"), newline="") as file:
        return [Question(*row) for row in csv.reader(file, delimiter="\t", quotechar=None)]


def folder():
    return cached("questions", (DEBIAN, PYPI, FOLDERS, CSV_LINES), _build).resolve()


def _build(link):
    corpus = link.with_suffix(".files")
    with tempfile.TemporaryDirectory() as name:
        unpacked = Path(name)
        run("env", "-C", unpacked, "apt-get", "download", *DEBIAN)
        run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", unpacked, *PYPI)
        for package in list(unpacked.iterdir()):
            if package.suffix == ".deb":
                run("dpkg-deb", "--extract", package, unpacked)
            else:
                zipfile.ZipFile(package).extractall(unpacked)
        for name, globs in FOLDERS.items():
            (corpus / name).mkdir(parents=True, exist_ok=True)
            for path in (path for glob in globs for path in unpacked.glob(glob)):
                name_there, data = path.name, path.read_bytes()
                if path.name == "METADATA":  # a wheel's README follows its headers
                    name_there, data = "README.md", data.partition(b"\n\n")[2]
                elif path.suffix == ".csv":
                    data = b"".join(data.splitlines(keepends=True)[:CSV_LINES])
                (corpus / name / name_there).write_bytes(data)
    link.symlink_to(corpus)


def _letters(text):
    text = re.sub(r"\]\([^)]*\)", "", text)  # the targets of links
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text)).lower()
