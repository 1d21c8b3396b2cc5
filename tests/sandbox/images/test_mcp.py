"""An MCP host's session in an image."""

import pytest

from tests.gateway.mcp.hosts import PlainHost
from tests.sandbox.images.hosts import ROOT, open_host

CELL = "from IPython.display import Markdown\nlines = !ls /bin/busybox\nMarkdown(f'# {lines.s}')"


@pytest.mark.slow
def test_the_url_names_the_image_and_cells_work_in_it(registry, busybox):
    image = registry.push("busybox", [busybox])
    settings = registry.settings | {"images": [f"{registry.address}/*"]}
    with (
        open_host(ROOT, {"spares": 0}, **settings) as host,
        host.serving() as gateway,
        PlainHost(gateway, f"image={image}") as model,
    ):
        model.initialize()
        assert "value: # /bin/busybox" in model.call("code_run", code=CELL)
