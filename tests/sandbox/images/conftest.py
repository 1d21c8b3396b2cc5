import pytest

from tests.rigs import images, needs


@pytest.fixture(scope="package")
def registry(tmp_path_factory):
    needs.root("look at the files of every user in an image")
    with images.registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="package")
def busybox():
    return images.busybox_layer()
