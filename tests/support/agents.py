"""MCP clients: the SDK's, and plain HTTP for what the SDK would not send."""

import contextlib
import json
import os

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from support.keys import bearer
from support.servers import CAG

OLD, NEW = "2025-11-25", "2026-07-28"
"""The last version of the protocol with a handshake, and the first without."""


@contextlib.asynccontextmanager
async def over_http(server, key=None, mode="auto", **options):
    options = {"headers": bearer(key) if key else {}, "timeout": 60} | options
    async with (
        httpx2.AsyncClient(verify=False, trust_env=False, **options) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


def over_stdio(url, folder, key=None, mode="auto"):
    env = os.environ | ({"CAG_API_KEY": key} if key else {})
    command = StdioServerParameters(command=CAG, args=["mcp", "--url", url], env=env, cwd=folder)
    return Client(command, mode=mode)


def request(method, params, version):
    """The message and its headers."""
    headers = {"MCP-Protocol-Version": version, "Content-Type": "application/json"}
    if version == NEW:
        envelope = {"protocolVersion": NEW, "clientCapabilities": {}}
        params = params | {"_meta": {f"io.modelcontextprotocol/{k}": envelope[k] for k in envelope}}
        headers |= {"Mcp-Method": method, "Mcp-Name": params.get("name") or params.get("uri", "-")}
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, headers


def post(server, method, key=None, headers=None, version=NEW, **params):
    message, own = request(method, params, version)
    headers = own | (bearer(key) if key else {}) | (headers or {})
    return server.http.post("/mcp", content=json.dumps(message), headers=headers)


def call(server, tool, key=None, headers=None, version=NEW, **arguments):
    """The structured result, or the text of a failed call."""
    response = post(server, "tools/call", key, headers, version, name=tool, arguments=arguments)
    assert response.status_code == 200, response.text
    result = response.json()["result"]
    [text] = [each["text"] for each in result["content"]]
    if result.get("isError"):
        return text
    assert json.loads(text) == result["structuredContent"]
    return result["structuredContent"]
