import base64
import io

import PIL.Image
import pytest

from tests.rigs import needs


@pytest.fixture(scope="module")
def client(gateway):
    """One session for all, as loading matplotlib is slow."""
    with gateway.connect() as client:
        imports = "import os, sys, matplotlib.pyplot as plt; from PIL import Image"
        if error := client.call("code:run", code=imports)["error"]:
            assert error["name"] == "ModuleNotFoundError", error
            needs.lacking("install the Debian packages python3-matplotlib and python3-pil")
        yield client


def pictures(images):
    opened = [PIL.Image.open(io.BytesIO(base64.b64decode(image["data"]))) for image in images]
    assert [picture.size for picture in opened] == [(i["width"], i["height"]) for i in images]
    return [picture.convert("RGB") for picture in opened]


@pytest.mark.parametrize("ending", ["", "plt.show()", "figure", "figure.show()", "display(figure)"])
def test_a_figure_comes_back_once(cells, ending):
    result = cells.run(f"figure = plt.figure(facecolor='red'); plt.plot([1, 2])\n{ending}")
    (picture,) = pictures(result["images"])
    assert (picture.getpixel((0, 0)), result["stderr"], result["error"]) == ((255, 0, 0), "", None)
    assert cells.run("1")["images"] == []


def test_each_show_is_an_image_and_an_event(cells):
    call = cells.start("for c in 'red', 'blue':\n plt.figure(facecolor=c); plt.plot(); plt.show()")
    images = cells.client.finish(call)["images"]
    assert [p.getpixel((0, 0)) for p in pictures(images)] == [(255, 0, 0), (0, 0, 255)]
    assert cells.client.events(call) == [{"type": "image", "data": image} for image in images]


def test_a_figure_that_cannot_be_drawn_is_an_error_of_that_call_alone(cells):
    result = cells.run(r"plt.title('$\\nonsense{$'); plt.figure(); plt.plot()")
    assert (result["error"]["name"], len(result["images"])) == ("ValueError", 1)


@pytest.mark.parametrize("use", ["{}", "{}.show()", "display({})", "{}.convert('CMYK')"])
def test_a_pillow_image(cells, use):
    (picture,) = pictures(cells.run(use.format("Image.new('RGB', (3, 2), 'blue')"))["images"])
    assert (picture.size, picture.getpixel((0, 0))) == ((3, 2), (0, 0, 255))


def test_any_images_and_text_fit_one_frame(cells):
    call = cells.start("""
for _ in range(22): display(Image.frombytes('RGB', (640, 640), os.urandom(640 * 640 * 3)))
print('\\1' * 99_999); print('\\1' * 99_999, file=sys.stderr); raise OSError('\\1' * 99_999)""")
    result = cells.client.finish(call)
    assert (len(pictures(result["images"])), result["truncated"]) == (20, True)
    assert [event["type"] for event in cells.client.events(call)].count("image") == 22


@pytest.mark.parametrize(("data", "why"), [("b'no'", "damaged"), ("bytes(33 << 20)", "32 MiB")])
def test_an_image_that_cannot_be_sent_is_named(cells, data, why):
    result = cells.run(f"class P:\n def _repr_png_(self): return {data}\ndisplay(P()); 1")
    assert (result["images"], result["value"], why in result["stderr"]) == ([], "1", True)
