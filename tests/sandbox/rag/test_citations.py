"""Chunks follow a document's structure, and each hit says where it is."""

import pytest
from fpdf import FPDF

from tests.harness import run_gateway
from tests.sandbox.documents import samples
from tests.sandbox.egress.origin import Origin
from tests.sandbox.rag.helpers import ids, prose, serving, whole
from tests.sandbox.rag.test_files import best, index

PLACES = {"headings", "lines", "anchor", "page", "slide", "cell", "sheet", "row"}
PAGES = {
    "/docs/tides": (b"<h1 id=top>Tides</h1><p>Twice a day.", 200, {"Content-Type": "text/html"}),
    "/docs/fees": (b"city,fee\nK\xf6ln,3", 200, {"Content-Type": "text/csv; charset=latin-1"}),
    "/moved": (b"", 302, {"Location": "/download"}),
    "/download": (samples.make_pdf("", "A dolphin."), 200, {}),
    "/gone": (b"", 404, {}),
}


def respond(request):
    request.reply(*PAGES[request.path])


@pytest.fixture(scope="module")
def site():
    with Origin(respond) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(site, tmp_path_factory):
    config = serving() | {"box": {"network": {"mode": "allowlist", "allow": [site.authority]}}}
    config["resources"]["upload"] = {"backend_class": "tests.sandbox.rag.upload.Upload"}
    with run_gateway(tmp_path_factory.mktemp("citations"), config) as running:
        yield running


def place(passage):
    return {key: passage[key] for key in PLACES & passage.keys()}


@pytest.mark.parametrize("inline", [True, False])
def test_a_passage_is_found_by_the_heading_above_it(client, inline):
    filler = prose("weather", 40)[:1200]
    sections = {"Oslo": 12, "Madrid": 7}.items()
    text = "".join(f"## {city}\n\n{filler}\n\nParking costs {n} euros.\n\n" for city, n in sections)
    if inline:
        index(client, {}, [], documents=[{"id": "guide", "text": text}])
    else:
        index(client, {"guide.md": text})
    for city, price in sections:
        found = best(client, f"parking in {city}")
        assert found["text"].endswith(f"Parking costs {price} euros.")
        assert found["headings"] == [city]


def with_bookmarks():
    pdf = FPDF()
    pdf.set_font("Helvetica")
    for lines in ["1 Birds", "They fly."], ["A heron wades.", "2 Fish", "A pike lurks."]:
        pdf.add_page()
        for line in lines:
            if line[0].isdigit():
                pdf.start_section(line[2:])
            pdf.cell(text=line, new_x="LMARGIN", new_y="NEXT")
    return bytes(pdf.output())


def test_each_hit_says_where_it_is(client):
    long_class = "class Harbour:\n" + "    x = 1\n" * 130 + "\n    @property\n    def buoy(self):\n"
    files = {
        "a.md": "---\ntitle: x\n---\n# Zoo\n\n```\n# no\n```\n\n## [Cats](cats.md)\n\nA lynx.\n",
        "a.rst": "Zoo\n===\n\nOpen.\n\nDogs\n~~~~\n\nA beagle.\n",
        "a.py": long_class + "        return 1\n\n\nANCHOR_CHAIN = 30\n",
        "a.sh": "# not a heading\n\necho oyster\n",
        "a.html": "<h1>Zoo</h1><h2 id=apes>Apes</h2><p>A gibbon.",
        "a.pdf": with_bookmarks(),
        "a.docx": samples.make_docx(),
        "a.pptx": samples.make_pptx(),
        "a.xlsx": samples.make_xlsx(),
        "a.ipynb": samples.make_notebook(),
        "a.eml": samples.make_mail(),
        "a.csv": "Account;1001\nPeriod;March\n\nDate;Text;Amount\n2024-03-01;Rent;900\n",
    }
    result = index(client, files)
    assert (result["skipped"], result["warnings"]) == ([], [])
    expected = {
        "lynx": ("a.md", {"headings": ["Zoo", "Cats"], "lines": [10, 12]}),
        "beagle": ("a.rst", {"headings": ["Zoo", "Dogs"], "lines": [6, 9]}),
        "buoy": ("a.py", {"headings": ["Harbour", "buoy"], "lines": [133, 135]}),
        "chain": ("a.py", {"lines": [138, 138]}),
        "oyster": ("a.sh", {"lines": [1, 3]}),
        "gibbon": ("a.html", {"headings": ["Zoo", "Apes"], "anchor": "apes"}),
        "heron": ("a.pdf", {"headings": ["Birds"], "page": 2}),
        "pike": ("a.pdf", {"headings": ["Fish"], "page": 2}),
        "madrid": ("a.docx", {"headings": ["Madrid", "Parking"]}),
        "fjord": ("a.pptx", {"headings": ["Oslo"], "slide": 1}),
        "visitors": ("a.pptx", {"slide": 4}),
        "paulo": ("a.xlsx#Fees!5", {"sheet": "Fees", "row": 5}),
        "warden": ("a.xlsx#Notes", {"sheet": "Notes"}),
        "levels": ("a.ipynb", {"headings": ["Tides"], "cell": 2}),
        "nine": ("a.eml", {"headings": ["Öffnungszeiten"]}),
        "rent": ("a.csv#1", {"row": 5}),
    }
    found = {word: best(client, word, mode="keyword") for word in expected}
    assert {word: (hit["id"], place(hit)) for word, hit in found.items()} == expected
    fields = {"path": "a.xlsx", "City": "Oslo", "Fee": 12, "Since": "2024-01-31", "Code": "007"}
    assert best(client, "", where={"Fee": {"$gt": 10}})["metadata"] == fields
    assert whole(client, "a.md", collection="session") == files["a.md"]


def test_words_are_found_however_the_lines_broke(client):
    files = {
        "a.pdf": samples.make_pdf("Some infor-\nmation on a well-\nknown tide."),
        "b.txt": "A light-\nhouse, a break\xadwater and a \ufb02otilla.",
    }
    index(client, files)
    for word in "information", "known", "lighthouse", "breakwater", "flotilla":
        assert len(ids(client, word, mode="keyword", collection="session")) == 1, word


def test_link_targets_and_contents_are_kept_but_not_searched(client):
    text = "- [Otters](#otters)\n\n# Otters\n\nThey [swim](https://example.com/walrus).\n"
    index(client, {"a.md": text})
    assert ids(client, "walrus", mode="keyword", collection="session") == []
    [found] = client.call("rag:search", query="otters", mode="keyword", collection="session")[
        "results"
    ]
    assert found["text"] == text.partition("\n\n")[2].strip()


def test_urls_are_indexed_under_the_network_policy(client, site):
    with Origin(respond) as unlisted:
        urls = [site.url + path for path in ("/docs/tides#top", "/docs/fees", "/moved", "/gone")]
        urls[2] = urls[2].replace("://", "://user:hunter2@")
        skipped = index(client, {}, [*urls, f"{unlisted.url}/download"])["skipped"]
        assert unlisted.seen == []
    assert "404" in skipped[0]["reason"] and unlisted.authority in skipped[1]["reason"]
    page = best(client, "twice")
    assert (page["id"], page["anchor"]) == (f"{site.url}/docs/tides", "top")
    assert best(client, "köln")["metadata"]["fee"] == 3
    paper = best(client, "dolphin")
    assert (paper["id"], paper["page"]) == (f"{site.url}/moved", 2)
    deleted = client.call("rag:delete", ids=["./", f"{site.url}/docs/"], collection="session")
    assert deleted == {"deleted": 2, "missing": ["./"]}


def test_a_page_that_changed_replaces_the_one_that_another_session_indexed(
    gateway, site, collection
):
    for word in b"ant", b"bee":
        PAGES["/news"] = word, 200, {}
        with gateway.connect() as client:
            index(client, {}, [f"{site.url}/news"], collection=collection)
            assert whole(client, f"{site.url}/news", collection=collection) == word.decode()


def test_absolute_paths_start_at_the_session_s_own_directory(client):
    client.call("session:open", resource="box", options={"cwd": "/workspace/app"})
    index(client, {"docs/a.md": "word", "b.md": "word"})
    at = {"collection": "session"}
    assert client.call("rag:get", id="/workspace/app/docs/a.md", **at)["id"] == "docs/a.md"
    assert "no document" in client.error("rag:get", id="/workspace/b.md", **at).message
    deleted = client.call("rag:delete", ids=["/workspace/b.md", "/workspace/app/docs/"], **at)
    assert deleted == {"deleted": 1, "missing": ["/workspace/b.md"]}
