"""The SDK's client, over both transports and in both generations of the protocol."""

import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest
from mcp import MCPError

from support.agents import NEW, OLD, over_http, over_stdio, request
from support.servers import eventually, free_port

HOTEL = {"question": "What is the hotel limit?"}
NAMES = ["ask", "search", "list_documents", "read_document"]


@pytest.mark.parametrize(("mode", "version"), [("legacy", OLD), ("auto", NEW)])
@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_whole_session(server, tmp_path, transport, mode, version):
    if transport == "http":
        connecting = over_http(server, "staff", mode)
    else:
        connecting = over_stdio(server.url, tmp_path, "staff", mode)
    async with connecting as client:
        assert client.protocol_version == version
        assert "verdict" in client.instructions
        tools = (await client.list_tools()).tools
        assert [tool.name for tool in tools] == NAMES
        assert all(tool.annotations.read_only_hint and tool.output_schema for tool in tools)

        async def result_of(tool, **arguments):
            """The client holds it to the tool's output schema."""
            return (await client.call_tool(tool, arguments)).structured_content

        answer = await result_of("ask", **HOTEL, quotes=True)
        assert (answer["verdict"], answer["sources"][0]["path"]) == ("supported", "travel.md")
        [passage] = (await result_of("search", query="vacation"))["passages"]
        part = await result_of("read_document", path=passage["path"], start=passage["start"])
        assert part["text"].startswith(passage["text"])
        paths = [each["path"] for each in (await result_of("list_documents"))["documents"]]
        resources = (await client.list_resources()).resources
        assert [each.name for each in resources] == paths
        for resource in resources:
            [contents] = (await client.read_resource(resource.uri)).contents
            assert contents.text == (await result_of("read_document", path=resource.name))["text"]
        [template] = (await client.list_resource_templates()).resource_templates
        uri = template.uri_template.replace("{+path}", "hr/año 50%25 %231%3F.md")
        assert "agosto" in (await client.read_resource(uri)).contents[0].text

        assert (await client.call_tool("ask", {})).is_error
        for refused in (client.call_tool("nothing"), client.read_resource(f"{uri}x")):
            with pytest.raises(MCPError) as refusal:
                await refused
            assert refusal.value.code == -32602

        if (transport, mode) != ("http", "legacy"):  # which cancels by a message to a session
            server.engine.script = lambda call: ["The ", threading.Event()]
            asking = asyncio.create_task(result_of("ask", question="Is there a slow hotel?"))
            await asyncio.to_thread(eventually, lambda: server.engine.running)
            asking.cancel()
            await asyncio.to_thread(eventually, lambda: not server.engine.running)
    assert not list(tmp_path.iterdir())


async def test_a_refusal_reaches_the_clients_user(server):
    with pytest.RaisesGroup(
        pytest.RaisesExc(MCPError, match="This API key is not valid"), flatten_subgroups=True
    ):
        async with over_http(server, "wrong"):
            pass


async def test_stdio_may_start_before_the_server_and_outlasts_it(serve, tmp_path):
    port = free_port()
    async with over_stdio(f"127.0.0.1:{port}/mcp", tmp_path, "key", "legacy") as client:

        async def ask():
            return (await client.call_tool("ask", HOTEL)).content[0].text

        assert [tool.name for tool in (await client.list_tools()).tools] == NAMES
        assert f"No server answers at http://127.0.0.1:{port}" in await ask()
        server = await asyncio.to_thread(serve, port=port, api_key="key")
        assert "answer number 1" in await ask()
        await asyncio.to_thread(server.stop)
        await asyncio.to_thread(serve, port=port, api_key="another")
        assert "CAG_API_KEY" in await ask()


def test_stdio_is_light_writes_only_messages_and_ends_with_its_input(server, tmp_path):
    """The address is wrong, so what answers is not an MCP server."""
    command = [sys.executable, "-X", "importtime", "-m", "cagserver", "mcp"]
    asking, _ = request("tools/call", {"name": "ask", "arguments": HOTEL}, NEW)
    with (
        (tmp_path / "imports").open("w") as imports,
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=os.environ | {"CAG_URL": f"{server.url}/static"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=imports,
        ) as process,
    ):
        process.stdin.write(b'\xff\n{"id": 5, "method": 1}\n' + json.dumps(asking).encode() + b"\n")
        process.stdin.flush()
        malformed, answered = (json.loads(process.stdout.readline()) for _ in range(2))
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"", 0)
    assert (malformed["id"], malformed["error"]["code"]) == (5, -32600)
    assert "does not speak MCP" in answered["result"]["content"][0]["text"]
    imported = {
        line.split("|")[-1].strip() for line in (tmp_path / "imports").read_text().split("\n")
    }
    assert "mcp" in imported
    assert not imported & {"torch", "numpy", "transformers", "fastapi"}


def test_the_server_starts_without_the_sdk():
    check = (
        "import sys, cagserver.cli.lifetime; sys.exit(any('mcp_types' in m for m in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
