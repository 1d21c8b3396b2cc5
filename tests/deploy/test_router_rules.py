"""Where the Kubernetes router sends each request. A real nginx names the place, with no cluster."""

import re

import pytest

from tests.deploy.routing import front_door
from tests.harness import ROOT
from tests.rigs.daemon import free_port
from tests.rigs.nginx import nginx


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    address = f"127.0.0.1:{free_port()}"
    shipped = (ROOT / "deploy/kubernetes/nginx.conf").read_text()
    site = shipped[shipped.index("resolver ") : shipped.rindex("}")].partition("\n")[2]
    site = re.sub(r"proxy_pass http://(\S+)\.towline\.svc\S+", r"return 200 \1;", site)
    with nginx(tmp_path_factory.mktemp("router"), site.replace("listen 8765", f"listen {address}")):
        yield front_door(address)


@pytest.mark.parametrize(
    ("path", "headers", "service"),
    [
        ("/", {}, "any-replica"),
        ("/?replica=towline-1", {}, "towline-1.replicas"),
        ("/mcp", {"Mcp-Session-Id": "towline-2~id"}, "towline-2.replicas"),
        ("/?replica=towline-1", {"Host": f"{'a' * 26}-towline-3.example"}, "towline-3.replicas"),
    ],
)
def test_a_request_goes_to_the_replica_that_it_names(front, path, headers, service):
    assert front.get(path, headers) == (200, service)


def test_no_other_host_can_be_named(front):
    assert front.get("/?replica=elsewhere.example")[0] == 404
