"""What a host gets, over each transport and in each era of the protocol."""

import base64
import io

import anyio
import pytest
from PIL import Image

from gateway.mcp import content
from tests.gateway.mcp.hosts import over_http, over_stdio, text_of
from tests.gateway.sample import journal
from tests.harness import wait_for


@pytest.mark.parametrize(
    ("transport", "mode", "version"),
    [
        ("stdio", "auto", "2026-07-28"),
        pytest.param("stdio", "legacy", "2025-11-25", marks=pytest.mark.slow),
        ("", "auto", "2025-11-25"),
        ("name=modern", "auto", "2026-07-28"),
    ],
)
async def test_tools_images_progress_errors_and_cancelling(
    gateway, tmp_path, transport, mode, version
):
    async with (
        over_stdio(tmp_path, "--url", gateway.url, mode=mode)
        if transport == "stdio"
        else over_http(gateway, transport, mode=mode)
    ) as host:
        assert host.protocol_version == version
        tools = {tool.name: tool for tool in (await host.list_tools()).tools}
        assert tools["bash_run"].input_schema["required"] == ["command"]
        assert "workspace" in tools["file_edit"].input_schema["properties"]["path"]["description"]
        assert "bash:" not in repr(tools)
        hints = [tools[name].annotations for name in ("file_read", "bash_run")]
        assert [(it.read_only_hint, it.destructive_hint) for it in hints] == [
            (True, False),
            (False, True),
        ]

        progress = []

        async def note(number, total, message):
            progress.append(message)
            if message.endswith("last\n"):
                tasks.start_soon(host.call_tool, "file_write", {"path": "seen", "content": ""})

        command = "seq 99999; echo last; until [ -e seen ]; do sleep 0.05; done"
        async with anyio.create_task_group() as tasks:
            began = anyio.current_time()
            done = await host.call_tool("bash_run", {"command": command}, progress_callback=note)
        assert "exit_code: 0\n" in done.content[0].text
        assert "<stdout>\n1\n2\n" in done.content[0].text
        assert 0 < len(progress) <= 10 * (anyio.current_time() - began) + 2

        Image.new("RGB", (3, 2)).save(picture := io.BytesIO(), "PNG")
        data = base64.b64encode(picture.getvalue()).decode()
        await host.call_tool("file_upload", {"path": "p.png", "data": data})
        text, image = (await host.call_tool("file_read", {"path": "p.png"})).content
        assert (image.mime_type, image.data) == ("image/png", data) and data not in text.text
        _, file = (await host.call_tool("file_download", {"path": "p.png"})).content
        assert file.resource.blob == data

        failed = await host.call_tool("bash_run", {})
        assert failed.is_error and "command" in failed.content[0].text
        assert (await host.call_tool("ticket:create", {})).is_error
        assert "bash_attach" not in tools and "broken_use" not in tools
        assert "No tool" in await text_of(host, "bash_attach", job=1)

        def cancelled():
            return sum("cancelled" in line for line in journal(gateway))

        async def cancel(*_):
            scope.cancel()

        before = cancelled()
        with anyio.CancelScope() as scope:
            await host.call_tool("counter_hang", {}, progress_callback=cancel)
        await anyio.to_thread.run_sync(wait_for, lambda: cancelled() > before)


@pytest.mark.slow
async def test_a_quiet_command_reports_progress(gateway):
    async def note(number, total, message):
        if message.startswith("Still running"):
            scope.cancel()

    async with over_http(gateway) as host:
        with anyio.CancelScope() as scope:
            await host.call_tool("bash_run", {"command": "sleep 50"}, progress_callback=note)
    assert scope.cancelled_caught


async def test_results_have_sizes_that_hosts_accept(gateway):
    async with over_http(gateway) as host:
        await host.call_tool("file_write", {"path": "dense", "content": "語" * 40_000})
        page = await text_of(host, "file_read", path="dense")
        assert 50_000 < len(page.encode()) <= content.MAX_TEXT_BYTES and "Ask for less" in page
        make = f"truncate -s {content.MAX_DOWNLOAD_BYTES} fits; truncate -s 1M large"
        await host.call_tool("bash_run", {"command": make})
        _, file = (await host.call_tool("file_download", {"path": "fits"})).content
        assert len(base64.b64decode(file.resource.blob)) == content.MAX_DOWNLOAD_BYTES
        assert "Compress the file" in await text_of(host, "file_download", path="large")


def test_pictures_that_dont_fit_are_counted():
    picture = {"mime": "image/png", "data": "A" * 400_000}
    blocks = content.Transcript().content({"images": [picture] * 3})
    assert [block.type for block in blocks] == ["text", "image", "image", "text"]
    assert blocks[-1].text.startswith("[1 of the attachments")


async def test_an_upload_is_all_or_nothing(gateway):
    async with over_http(gateway) as host:
        await host.call_tool("file_write", {"path": "a", "content": "old"})
        piece = {"path": "a", "data": base64.b64encode(b"new").decode(), "size": 6}
        await host.call_tool("file_upload", piece)
        assert "content: old" in await text_of(host, "file_read", path="a")
        await host.call_tool("file_upload", piece | {"offset": 3})
        assert "content: newnew" in await text_of(host, "file_read", path="a")
