"""MCP over standard input and output, in front of a running server's `/mcp`.

It greets the host by itself, so that a host may start before the server and outlast a restart.
"""

import ssl
from functools import partial
from typing import Any, TypeVar

import httpx2
import mcp_types as types
from mcp import MCPError, stdio_server
from mcp.server.context import ServerRequestContext
from mcp.shared import inbound
from mcp_types.version import LATEST_MODERN_VERSION

from cagserver.api.client import CONNECT_SECONDS, WANTS_KEY, Client
from cagserver.api.mcp.definitions import TOOLS, failed_call, new_server
from cagserver.errors import Overloaded, Unavailable

R = TypeVar("R", bound=types.Result)
Call = ServerRequestContext[Any, Any]

_ENVELOPE = {
    types.PROTOCOL_VERSION_META_KEY: LATEST_MODERN_VERSION,
    types.CLIENT_CAPABILITIES_META_KEY: {},
}


async def serve_stdio(client: Client) -> None:
    async with httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {key}"} if (key := client.key()) else None,
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
        verify=ssl.create_default_context(),
        trust_env=False,  # like the other commands, it uses no proxy
    ) as http:
        relay = _Relay(client, http)
        server = new_server(
            on_list_tools=relay.list_tools,
            on_call_tool=relay.call_tool,
            on_list_resources=partial(relay.forward, types.ListResourcesResult),
            on_read_resource=partial(relay.forward, types.ReadResourceResult),
        )
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())


class _Relay:
    def __init__(self, client: Client, http: httpx2.AsyncClient) -> None:
        self._client = client
        self._http = http

    async def list_tools(self, call: Call, params: types.RequestParams) -> types.ListToolsResult:
        """Hosts ask once. Were this to fail, they would have no tools until they restart."""
        try:
            return await self.forward(types.ListToolsResult, call, params)
        except MCPError as error:
            if error.code not in (Unavailable.status, Overloaded.status):
                raise
            return types.ListToolsResult(tools=TOOLS)

    async def call_tool(self, call: Call, params: types.RequestParams) -> types.CallToolResult:
        try:
            return await self.forward(types.CallToolResult, call, params)
        except MCPError as error:
            if error.code < 0:  # the protocol's own, and not an HTTP status
                raise
            return failed_call(error.message)

    async def forward(self, kind: type[R], call: Call, params: types.RequestParams) -> R:
        """Cancelling it closes the connection, which stops the server's work."""
        given = params.model_dump(mode="json", by_alias=True, exclude_none=True)
        headers = {
            inbound.MCP_PROTOCOL_VERSION_HEADER: LATEST_MODERN_VERSION,
            inbound.MCP_METHOD_HEADER: call.method,
        }
        if named_by := inbound.NAME_BEARING_METHODS.get(call.method):
            headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(given[named_by])
        message = {"jsonrpc": "2.0", "id": 1, "method": call.method}
        try:
            response = await self._http.post(
                f"{self._client.url}/mcp",
                json=message | {"params": given | {"_meta": _ENVELOPE}},
                headers=headers,
            )
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            raise MCPError(Unavailable.status, str(self._client.no_server(error))) from None
        if response.status_code == 401:
            raise MCPError(401, WANTS_KEY)
        try:
            reply = response.json()
            if "error" in reply:
                raise MCPError.from_error_data(types.ErrorData.model_validate(reply["error"]))
            return kind.model_validate(reply["result"] | {"_meta": None})
        except (ValueError, LookupError, TypeError):
            raise MCPError(
                Unavailable.status,
                f"What answers at {self._client.url} does not speak MCP (HTTP "
                f"{response.status_code}). Check --url, and that the server is up and up to date.",
            ) from None
