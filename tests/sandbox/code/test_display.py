"""IPython's display objects and protocol, in a box that needn't have IPython."""

import re

import pytest

from tests.sandbox.code.test_figures import pictures

SETUP = """
import base64, PIL.Image
from IPython.display import *
PIL.Image.new('RGB', (3, 2), 'blue').save('a.png')
PIL.Image.new('RGB', (3, 2), 'blue').save('a.jpg')
png = open('a.png', 'rb').read()
encoded = base64.b64encode(png).decode()
def having(**methods): return type('A', (), methods)()
"""
PICTURES = [
    "Image('a.png')",
    "display(Image(filename='a.jpg', width=9))",
    "Image(data=png)",
    "display_html(f'<img src=\"data:image/png;base64,{encoded}\">', raw=True)",
    "HTML(f'<img src=\"data:image/png;base64,{encoded}\">')",
    "display({'image/png': encoded}, raw=True)",
    "having(_repr_png_=lambda _: (png, {}))",
    "having(_repr_mimebundle_=lambda _, **k: {'image/png': encoded, 'text/plain': 'a'})",
    "having(_ipython_display_=lambda _: display(Image(png)))",
]
TEXTS = [
    ("Markdown('# é')", "# é"),
    ("HTML('<style>b{}</style><table><tr><th>a<th>b<tr><td><td>2</table>')", "| a | b\n| | 2"),
    (
        "HTML('<table><tr><th rowspan=2>a<td>1<td rowspan=3>z<tr><td>2<tr><td>b<td>3</table>')",
        "| a | 1 | z\n| a | 2 | z\n| b | 3 | z",
    ),
    (
        "HTML('<table><tr><th colspan=2 rowspan=2>a<th>b<tr><td>1<tr><td>x<td>y<td>2</table>')",
        "| a | | b\n| a | | 1\n| x | y | 2",
    ),
    ("Math('x^2')", "$\\displaystyle x^2$"),
    ("JSON({'a': 'é'})", '{"a": "é"}'),
    ("having(_repr_html_=lambda _: '<b>a</b> b')", "a b"),
    ("having(_repr_html_=lambda _: 1 / 0, __repr__=lambda _: 'its own')", "its own"),
]
NOT_SHOWN = [
    ("Image(url='https://example.com/a.png')", "isn't fetched"),
    ("Javascript('1')", "isn't run"),
    ("IFrame('a.html', 1, 1)", "needs a browser"),
    ("display({'application/x-thing': 1}, raw=True)", "application/x-thing can't be shown"),
    ("having(_repr_png_=lambda _: 1 / 0)", "_repr_png_ failed. ZeroDivisionError"),
]


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.connect() as client:
        assert client.call("code:run", code=SETUP)["error"] is None
        yield client


@pytest.mark.parametrize("code", PICTURES)
def test_pictures(cells, code):
    result = cells.run(code)
    assert (result["error"], result["stdout"], result["stderr"]) == (None, "", "")
    assert [picture.size for picture in pictures(result["images"])] == [(3, 2)]


@pytest.mark.parametrize(("code", "text"), TEXTS)
def test_texts(cells, code, text):
    result = cells.run(f"clear_output(wait=True); display({code}); {code}")
    assert (result["stdout"], result["value"], result["stderr"]) == (text + "\n", text, "")


@pytest.mark.parametrize(("code", "words"), NOT_SHOWN)
def test_what_cannot_be_shown_says_so(cells, code, words):
    result = cells.run(code)
    assert result["error"] is None
    assert words in f"{result['stderr']}{result['value']}"


def test_a_chart_with_no_browser_to_draw_it_is_saved(cells):
    cells.run("import os; path, os.environ['PATH'] = os.environ['PATH'], '/nowhere'")
    said = cells.run("display(SVG('<svg/>')); os.environ['PATH'] = path")["stderr"]
    saved = re.search(r"no Chromium .* saved as (\S+):", said)[1]
    assert "image/svg+xml" in cells.client.sh(f"cat {saved}")


def test_matplotlib_works_beside_it_and_finds_fonts(cells):
    result = cells.run(
        "import matplotlib.pyplot as plt; plt.title('売上 매출 🚀'); plt.tight_layout()"
    )
    assert (result["error"], result["stderr"], len(result["images"])) == (None, "", 1)
    assert "No font that matplotlib can draw has 𓀀" in cells.run("plt.title('𓀀')")["stderr"]


def test_a_missing_font_is_named_once(cells):
    result = cells.run("import matplotlib.pyplot as plt; plt.title('a', family='Absent')")
    assert result["stderr"].count("Absent") == 1


def test_the_matplotlib_magic_brings_showing_back(cells):
    cells.run("import matplotlib.pyplot as plt; plt.switch_backend('agg')")
    result = cells.run("%matplotlib inline\nfor _ in 1, 2: plt.plot(); plt.show()")
    assert len(result["images"]) == 2


@pytest.mark.parametrize(
    "statement",
    [
        "from IPython.display import HTML as html",
        "from IPython import display; html = display.HTML",
        "import IPython.display as module; html = module.HTML",
        "import IPython; html = IPython.display.HTML",
        "from IPython.core.display import HTML as html",
    ],
)
def test_libraries_do_not_find_the_substitute(cells, statement):
    library = "exec('import IPython', {'__name__': 'library'})"
    result = cells.run(f"import sys\n{statement}\nassert html is HTML\n{library}")
    assert result["error"]["message"] == "No module named 'IPython'"


def test_a_bare_import_of_the_substitute_is_gone_when_a_library_loads(cells):
    assert cells.value("import IPython, sys, colorsys; 'IPython' in sys.modules") == "False"


def test_a_plain_cell_loads_none_of_this(gateway):
    with gateway.connect() as client:
        code = "import sys; sorted(n.split('.')[-1] for n in sys.modules if 'in_box.python.' in n)"
        loaded = client.call("code:run", code=code)["value"]
    assert loaded == "['cells', 'changes', 'imports', 'on_demand', 'output', 'runner']"
