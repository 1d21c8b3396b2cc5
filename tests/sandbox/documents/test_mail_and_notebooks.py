import base64
from email.message import EmailMessage

import pytest

from sandbox.server.backends.resources.rag.engine.ingest.chunking import Structure, chunks_of
from schemas.errors import ToolError
from tests.sandbox.documents.samples import make_docx, make_mail, make_notebook, make_png, read

MAIL = "# Öffnungszeiten\n\nFrom: Café <cafe@example.com>\n\nThe café opens at nine."
NOTEBOOK = """\
[Cell 1]

# Tides
Measured hourly.

[Cell 2]

```python
# draw it
plot(levels)
```

```output
100%
done
```

[Picture 1]

```output
KeyError: 'ebb'
```"""


@pytest.mark.parametrize("encoding", ["base64", "quoted-printable", "8bit"])
@pytest.mark.parametrize(("mark", "line_end"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
async def test_mail_reads_the_same_however_it_was_encoded(encoding, mark, line_end):
    document = await read(mark + make_mail(encoding=encoding).replace(b"\n", line_end), "a.eml")
    assert (document.title, document.text) == ("Öffnungszeiten", MAIL)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8"])
@pytest.mark.parametrize("kind", ["plain", "html"])
@pytest.mark.parametrize("words", ["Le café", "It costs £5", "A naïve idea", "Grüße aus Köln"])
async def test_mail_that_declares_no_charset(words, kind, encoding):
    part = f"Content-Type: text/{kind}\n\n{words}"
    body = multipart("mixed", part, f'Content-Type: text/plain; name="{words}"\n\n.')
    document = await read(f"Subject: {words}\nTo: Zoë\n{body}".encode(encoding), "a.eml")
    assert document.text == f"# {words}\n\nTo: Zoë\n\n{words}\n\n## Attachment: {words}\n\n."
    assert ["no charset" in each for each in document.warnings] == [True] * (encoding != "utf-8")


async def test_mail_that_declares_the_wrong_charset_says_so():
    mail = "Subject: S\nContent-Type: text/plain; charset=utf-8\n\nLe café ouvre"
    [warning] = (await read(mail.encode("latin-1"), "a.eml")).warnings
    assert "not all utf-8" in warning


async def test_a_notebook_may_hold_nan():
    notebook = make_notebook().replace(b'"nbformat"', b'"range": [NaN, -Infinity], "nbformat"')
    assert (await read(notebook, "a.ipynb")).text == NOTEBOOK


async def test_attachments_are_read_or_named():
    document = await read(make_mail(**{"trip.docx": make_docx(), "x.png": make_png(2)}), "a.eml")
    assert "## Attachment: trip.docx\n\n### Oslo\n\n#### Parking\n\nIt costs 12" in document.text
    [warning] = document.warnings
    assert "x.png" in warning and "a picture" in warning


async def test_a_mailbox_with_html_in_another_charset_and_a_forwarded_message():
    inner, outer = EmailMessage(), EmailMessage()
    inner["Subject"], outer["Subject"] = "Inner", "Outer"
    inner.set_content("Deep.")
    outer.set_content("See the HTML.")
    outer.add_alternative("<p>Привет", subtype="html", charset="koi8-r")
    outer.add_attachment(inner)
    separator = b"From cafe@example.com Mon Jan  1 09:00:00 2024\n"
    mailbox = separator + make_mail() + b"\n" + separator + bytes(outer)
    text = (await read(mailbox, "a.mbox")).text
    assert text == f"{MAIL}\n\n# Outer\n\nПривет\n\n## Inner\n\nDeep."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_notebook_gives_its_cells_outputs_and_pictures(encoding):
    document = await read(make_notebook().decode().encode(encoding), "a.ipynb")
    assert (document.text, document.pictures) == (NOTEBOOK, (make_png(),))


@pytest.mark.parametrize(("name", "cause"), [("a.ipynb", "not a notebook"), ("a.eml", "not mail")])
async def test_a_file_that_is_not_what_its_name_says(name, cause):
    with pytest.raises(ToolError, match=cause):
        await read(b"Just some words.", name)


def multipart(kind, *parts):
    body = "".join(f"--b\n{part}\n" for part in parts)
    return f"Content-Type: multipart/{kind}; boundary=b\n\n{body}--b--\n"


@pytest.mark.parametrize(
    ("rest", "text"),
    [
        ("\n# a comment\nls", "# a comment\nls"),
        ("Content-Type: text/plain; charset=us-ascii\n\ncafé", "café"),
        (multipart("alternative", "\nWords", "Content-Type: text/html\n\n<p>"), "Words"),
        (multipart("related", "\nOne", "Content-Type: text/css\n\np{}", "\nTwo"), "One\n\nTwo"),
        ("Content-Type: message/delivery-status\n\nStatus: 5.1.1\n", "Status: 5.1.1"),
        (
            "Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n"
            + base64.b64encode(b"Subject: Inner\n\nDeep").decode(),
            "## Inner\n\nDeep",
        ),
    ],
)
async def test_no_text_of_a_mail_is_lost_or_changed(rest, text):
    assert (await read(f"Subject: S\n{rest}".encode(), "a.eml")).text == f"# S\n\n{text}"


async def test_a_mails_text_stays_under_its_own_subject():
    picture = "Content-Type: image/gif\n\nGIF89a"
    bodies = multipart("mixed", "\nThanks\n=====\n```", picture, "\nMore"), "\nHello"
    mailbox = "".join(f"From a@b 09:00\nSubject: S{n}\n{body}\n" for n, body in enumerate(bodies))
    document = await read(mailbox.encode(), "a.mbox", for_search=True)
    chunks = chunks_of(document.text, Structure(headings=document.headings), 1000, lambda: None)
    assert [(document.text[c.start : c.stop].split()[-1], c.place.headings) for c in chunks] == [
        ("```", ("S0",)),
        ("image/gif", ("S0", "Attachment: image/gif")),
        ("More", ("S0",)),
        ("Hello", ("S1",)),
    ]


async def test_only_mail_is_taken_for_mail_by_its_first_line():
    note = "Received: 3 boxes\nSent: 2\n\nAll is well."
    assert (await read(note.encode(), "stock.txt")).text == note
    for hops in 1, 1000:
        assert (await read(b"Received: by a.example\n" * hops + make_mail(), "1")).text == MAIL
