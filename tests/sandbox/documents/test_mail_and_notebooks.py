from email.message import EmailMessage

import pytest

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
