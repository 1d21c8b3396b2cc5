"""Cells with the real IPython, and today's table and plot libraries, mounted into the box."""

import shutil
import tempfile

import pytest

from tests.rigs import rootfs
from tests.sandbox.code import test_display
from tests.sandbox.code.test_figures import pictures

pytestmark = pytest.mark.slow

PACKAGES = [
    *("ipython==9.19.1", "pandas==3.1.2", "polars==2.2.0", "matplotlib==3.11.2"),
    *("seaborn==0.13.2", "plotly==7.3.0", "bokeh==3.9.2"),
    *("altair==6.4.0", "vl-convert-python==1.9.0.post1"),
]
SETUP = """
import pandas as pd
title = 'Sales 売上 매출 مبيعات 🚀'
frame = pd.DataFrame({'x': [1, 2, 3], 'y': [2, 3, 1]})
"""
BOKEH = """
from bokeh.plotting import figure, output_notebook, show
from bokeh.layouts import gridplot
output_notebook()
def bars():
    plot = figure(title=title, width=400, height=300)
    plot.vbar(x=frame.x, top=frame.y, width=0.8, color='red')
    return plot
"""
PLOTLY = """import plotly.express as px
px.bar(frame, 'x', 'y', title=title).update_traces(marker_color='red')"""
ALTAIR = """import altair as alt
alt.Chart(frame, title=title).mark_bar(color='red').encode(x='x:O', y='y')"""
PLOTS = {
    "pandas": "frame.plot.bar(title=title, color='red')",
    "seaborn": "import seaborn as sns; sns.set_theme()\n"
    "sns.catplot(frame, x='x', y='y', kind='bar', color='red', saturation=1).set(title=title)",
    "plotly": PLOTLY,
    "plotly-show": PLOTLY + ".show()",
    "altair": ALTAIR,
    "altair-show": ALTAIR + ".show()",
    "bokeh": BOKEH + "show(bars())",
    "bokeh-grid": BOKEH + "gridplot([[bars(), bars()], [bars(), None]])",
    "svg": """SVG('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 4 4">'
        '<circle cx="2" cy="2" r="1" fill="red"/></svg>')""",
}


@pytest.fixture(scope="module")
def config():
    def install(path):
        with tempfile.TemporaryDirectory() as folder:
            pip = "/usr/bin/python3", "-m", "pip", "install", "--no-compile"
            rootfs.run(*pip, "--target", folder, *PACKAGES)
            shutil.copytree(folder, path)
        path.chmod(0o755)

    libraries = rootfs.cached("data-libraries", PACKAGES, install)
    # The box's user can't enter the cache.
    with tempfile.TemporaryDirectory() as folder:
        rootfs.run("cp", "-aT", "--reflink=auto", libraries, folder)
        # An empty virtual environment hides Debian's own numpy and matplotlib.
        rootfs.run("/usr/bin/python3", "-m", "venv", "--without-pip", f"{folder}/venv")
        yield {
            "box": {
                "mounts": [{"source": folder, "target": "/libraries"}],
                "env": {"PYTHONPATH": "/libraries"},
            },
            "resources": {"bash": {}, "code": {}},
        }


@pytest.fixture(scope="module")
def client(gateway):
    with gateway.connect() as client:
        client.sh("PATH=/libraries/venv/bin:$PATH")
        code = f"{test_display.SETUP}{SETUP}import IPython; IPython.__file__"
        assert client.call("code:run", code=code)["value"] == "'/libraries/IPython/__init__.py'"
        yield client


test_pictures = test_display.test_pictures
test_texts = test_display.test_texts
test_what_cannot_be_shown_says_so = test_display.test_what_cannot_be_shown_says_so


@pytest.mark.parametrize(
    "table", ["pd.DataFrame({})", "pd.DataFrame({}).style", "pl.DataFrame({})"]
)
def test_a_wide_table_is_whole(cells, table):
    columns = {f"column_{number}": [f"{number} " + "long" * 15] for number in range(10, 25)}
    lines = cells.value("import polars as pl\n" + table.format(columns)).split("\n")
    assert any(all(name in line for name in columns) for line in lines)
    assert any(all(value in line for (value,) in columns.values()) for line in lines)


@pytest.mark.parametrize("name", PLOTS)
def test_a_plot_is_one_picture(cells, name, tmp_path):
    result = cells.run(PLOTS[name])
    assert (result["error"], result["stdout"], result["stderr"]) == (None, "", "")
    assert len(result["value"] or "") < 200
    (picture,) = pictures(result["images"])
    picture.save(tmp_path / f"{name}.png")
    pixels = picture.width * picture.height
    assert {colour: count for count, colour in picture.getcolors(pixels)}[255, 0, 0] > pixels / 20
