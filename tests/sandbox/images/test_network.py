"""An image's programs reach an allowed host without the proxy, whoever runs the gateway."""

import pytest

from tests.rigs.images import entry, layer
from tests.sandbox.egress.origin import Origin
from tests.sandbox.images.hosts import ORDINARY, ROOT, open_host


@pytest.mark.parametrize("user", [ROOT, ORDINARY])
def test_a_client_that_ignores_the_proxy_connects_despite_the_images_resolv_conf(
    registry, busybox, user
):
    stale = layer(entry("etc/resolv.conf", b"nameserver 127.0.0.11\n"))
    image = registry.push("stale-resolver", [busybox, stale])
    box = {"network": {"mode": "allowlist", "allow": ["host.internal"]}, "spares": 0}
    with (
        Origin(lambda request: request.reply(b"ahoy")) as site,
        open_host(user, box, **registry.settings | {"images": [image]}) as host,
        host.serving() as gateway,
        gateway.connect(f"image={image}") as client,
    ):
        assert client.sh(f"wget -Y off -qO- http://host.internal:{site.port}/") == "ahoy"
        assert "other.test is blocked" in client.bash("nc other.test 1")["network_errors"][0]
