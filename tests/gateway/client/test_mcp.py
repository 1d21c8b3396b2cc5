"""The bridge, driven by the official client."""

import base64
import io
import json

import anyio
import psutil
import pytest
from mcp import Client, StdioServerParameters
from PIL import Image

from tests.gateway.sample import journal
from tests.harness import alive, run_gateway, towline_command, towline_environment, wait_for


def bridge(directory, *arguments, **options):
    command, *words = towline_command("mcp", *arguments)
    env = towline_environment(directory)
    return Client(
        StdioServerParameters(command=command, args=words, env=env, cwd=directory), **options
    )


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_tools_images_progress_errors_and_cancelling(gateway, tmp_path, mode):
    async with bridge(tmp_path, "--url", gateway.url, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["bash_run"].input_schema["required"] == ["command"]

        progress = []

        async def note(number, total, message):
            progress.append(message)
            if message.endswith("last\n"):
                tasks.start_soon(client.call_tool, "file_write", {"path": "seen", "content": ""})

        command = "seq 9999999; echo last; until [ -e seen ]; do sleep 0.05; done"
        async with anyio.create_task_group() as tasks:
            began = anyio.current_time()
            done = await client.call_tool("bash_run", {"command": command}, progress_callback=note)
        assert json.loads(done.content[0].text)["stdout"].startswith("1\n2\n")
        assert 0 < len(progress) <= 10 * (anyio.current_time() - began) + 1

        Image.new("RGB", (3, 2)).save(picture := io.BytesIO(), "PNG")
        data = base64.b64encode(picture.getvalue()).decode()
        await client.call_tool("file_upload", {"path": "p.png", "data": data})
        text, image = (await client.call_tool("file_read", {"path": "p.png"})).content
        assert (image.mime_type, image.data) == ("image/png", data) and data not in text.text
        assert (await client.call_tool("file_download", {"path": "p.png"})).content[
            1
        ].resource.blob == data

        failed = await client.call_tool("bash_run", {})
        assert failed.is_error and "command" in failed.content[0].text
        assert (await client.call_tool("ticket:create", {})).is_error
        assert "bash_attach" not in tools
        assert "No tool" in (await client.call_tool("bash_attach", {"job": 1})).content[0].text

        await client.call_tool("counter_add", {"amount": 1})
        before = sum("cancelled" in line for line in journal(gateway))
        with anyio.move_on_after(1):
            await client.call_tool("counter_hang", {})
        await anyio.to_thread.run_sync(
            wait_for, lambda: sum("cancelled" in line for line in journal(gateway)) > before
        )


async def test_the_model_is_told_when_the_session_has_ended(tmp_path):
    with run_gateway(tmp_path / "gateway", {"resources": {"bash": {}}}) as gateway:
        async with bridge(tmp_path, "--url", gateway.url) as client:
            await client.list_tools()
            gateway.process.terminate()
            await anyio.to_thread.run_sync(gateway.process.wait)
            assert "restart" in (await client.call_tool("bash_jobs", {})).content[0].text


async def test_without_a_url_it_runs_a_gateway_that_ends_with_it(tmp_path):
    (tmp_path / "own.json").write_text('{"resources": {"bash": {}}}')
    (tmp_path / "config.json").write_text("somebody else's")
    others = set(psutil.Process().children(recursive=True))
    async with bridge(tmp_path, "--config", "own.json") as client:
        done = await client.call_tool("bash_run", {"command": "sleep 999 & pwd"})
        assert json.loads(done.content[0].text)["stdout"] == "/workspace\n"
        started = set(psutil.Process().children(recursive=True)) - others
    wait_for(lambda: not alive(started))


async def test_transfers_are_all_or_nothing(gateway, tmp_path):
    async with bridge(tmp_path, "--url", gateway.url) as client:

        async def read():
            page = await client.call_tool("file_read", {"path": "a"})
            return json.loads(page.content[0].text)["content"]

        await client.call_tool("file_write", {"path": "a", "content": "old"})
        piece = {"path": "a", "data": base64.b64encode(b"new").decode(), "size": 6}
        await client.call_tool("file_upload", piece)
        assert await read() == "old"
        await client.call_tool("file_upload", piece | {"offset": 3})
        assert await read() == "newnew"

        change = "truncate -s 7M a; (while :; do echo $RANDOM 1<> a; done) &> /dev/null & sleep 0.1"
        await client.call_tool("bash_run", {"command": change})
        failed = await client.call_tool("file_download", {"path": "a"})
        (only,) = failed.content
        assert failed.is_error and "changed while" in only.text
