"""Programs that have never heard of Towline drive it as they are."""

import json
import os
import pty
import re
import select
import subprocess

import jsonschema
import pytest
import referencing
from referencing.jsonschema import DRAFT7

from tests.gateway.sample import sample_config
from tests.harness import ROOT, run_gateway
from tests.rigs import npm


@pytest.fixture(scope="module")
def packages():
    return npm.install(
        "wscat@6.1.0",
        "rpc-websockets@9.1.1",
        "@open-rpc/meta-schema@1.14.9",
        "@json-schema-tools/meta-schema@1.8.3",
    )


@pytest.fixture(scope="module")
def config():
    return sample_config()


def node(packages, script):
    done = subprocess.run(["node", "-e", script], cwd=packages, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("token", [None, "a token of my own"])
def test_the_printed_lines_work_when_pasted(tmp_path, packages, token):
    with run_gateway(
        tmp_path, {"resources": {"bash": {}}}, env={"TOWLINE_TOKEN": token}
    ) as gateway:
        command, request = re.findall(r"^  (\S.*)", gateway.banner, re.M)
        env = {
            "PATH": f"{packages}/node_modules/.bin:{os.environ['PATH']}",
            "TOWLINE_TOKEN": token or "",
        }
        keyboard, terminal = pty.openpty()
        screen = b""

        def wait_to_see(text):
            nonlocal screen
            while text not in screen:
                assert select.select([keyboard], [], [], 60)[0], screen
                screen += os.read(keyboard, 4096)

        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        with subprocess.Popen(["bash", "-c", command], env=env, **streams) as wscat:
            try:
                wait_to_see(b"Connected")
                os.write(keyboard, request.encode() + b"\r")
                wait_to_see(b'"exit_code":0')
                os.write(keyboard, b"\x03")
                wscat.wait(60)
            finally:
                wscat.kill()
                os.close(keyboard)
                os.close(terminal)
    assert screen.index(rb'"data":"a\n"') < screen.index(rb'"data":"b\n"')


def test_a_json_rpc_library(gateway, packages):
    script = f"""
        const {{ Client }} = require("rpc-websockets");
        const client = new Client("{gateway.url}/?token={gateway.token}");
        const events = [];
        client.on("stream", (event) => events.push(event.data));
        client.on("open", async () => {{
            const result = await client.call("bash:run", ["echo hi"]);
            const error = await client.call("bash:nope").catch((error) => error.code);
            console.log(JSON.stringify([events, result.stdout, error]));
            client.close();
        }});
    """
    assert node(packages, script) == [["hi\n"], "hi\n", -32601]


def test_the_openrpc_documents_are_valid(client, packages):
    script = """console.log(JSON.stringify([
        require("@open-rpc/meta-schema").openrpcDocument,
        require("@json-schema-tools/meta-schema").jsonSchema,
    ]))"""
    meta_schema, json_schema = node(packages, script)
    resource = DRAFT7.create_resource(json_schema)
    addresses = [json_schema["$id"], json_schema["$id"].rstrip("/")]
    registry = referencing.Registry().with_resources((address, resource) for address in addresses)
    validator = jsonschema.Draft7Validator(meta_schema, registry=registry)
    document = client.call("rpc.discover")
    validator.validate(document)
    validator.validate(json.loads((ROOT / "schemas/openrpc.json").read_text()))
    assert not validator.is_valid(document | {"methods": [{"name": "no params"}]})
