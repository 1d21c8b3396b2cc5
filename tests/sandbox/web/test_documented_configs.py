import json
import re

import pytest

from tests.harness import ROOT, run_gateway

EXAMPLES = [
    json.loads(block)
    for page in ("network.md", "web-tools.md")
    for block in re.findall(r"```json\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_gateway_starts_with_it(tmp_path, example):
    with run_gateway(tmp_path, example) as gateway, gateway.connect() as client:
        served = {tool["name"] for tool in client.call("tools:list")["tools"]}
    assert ({"search", "translate"} <= served) == ("apis" in example)
