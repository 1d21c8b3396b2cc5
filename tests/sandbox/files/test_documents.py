"""`file:read` of documents."""

import base64

import pytest

from tests.sandbox.documents import samples
from tests.sandbox.documents.test_mail_and_notebooks import MAIL, NOTEBOOK
from tests.sandbox.documents.test_office import SHEETS, SLIDES, TEXT


def put(client, path, data):
    client.call("file:upload", path=path, data=base64.b64encode(data).decode())


def pages(client, path, **params):
    position = {}
    while position is not None:
        yield (page := client.call("file:read", path=path, **params, **position))
        position = page["next"]


def test_each_format_is_read_as_text_in_pages_that_add_up(client):
    for path, data, text in [
        ("paper", samples.make_pdf("One", "Two"), "[Page 1]\n\nOne\n\n[Page 2]\n\nTwo"),
        ("a.docx", samples.make_docx(), TEXT),
        ("a.xlsx", samples.make_xlsx(), SHEETS),
        ("a.pptx", samples.make_pptx(), SLIDES),
        ("a.EML", samples.make_mail(), MAIL),
    ]:
        put(client, path, data)
        assert "".join(page["content"] for page in pages(client, path, limit=4)) == text
    page = client.call("file:read", path="paper", offset=3, limit=1, line_numbers=True)
    assert page["content"] == "3: One\n"
    assert "at line 7" in client.error("file:read", path="paper", offset=8).message
    assert "no column" in client.error("file:read", path="paper", column=10).message


def test_a_document_that_changed_is_read_again(client):
    for word in "ant", "bee":
        put(client, "a.eml", samples.make_mail(word * 30_000))
        assert "".join(page["content"] for page in pages(client, "a.eml")).endswith(word * 30_000)


def test_a_notebook_comes_as_cells_and_pictures_or_as_its_source(client):
    put(client, "a.ipynb", samples.make_notebook())
    [page] = pages(client, "a.ipynb")
    assert page["content"] == NOTEBOOK
    assert [base64.b64decode(image["data"]) for image in page["images"]] == [samples.make_png()]
    assert client.call("file:read", path="a.ipynb", encoding="utf-8")["content"].startswith('{"')

    put(client, "many.ipynb", samples.make_notebook(8, samples.make_png(4)))
    assert [len(page["images"]) for page in pages(client, "many.ipynb")] == [6, 2]


@pytest.mark.parametrize(
    ("path", "data", "said"),
    [("a.ipynb", b"<<<<<<< HEAD", "pass `encoding`"), ("a.docx", b"PK\3\4\0\0", "damaged")],
)
def test_a_document_that_cannot_be_read_says_why(client, path, data, said):
    put(client, path, data)
    assert said in client.error("file:read", path=path).message
