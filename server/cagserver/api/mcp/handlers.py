"""What the server does for each MCP method. The middleware has made the principal by now."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import mcp_types as types
from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from pydantic_core import to_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from cagserver.api.http.errors import mcp_error
from cagserver.api.http.middleware import HUNG_UP, context_of, principal_of, service_of
from cagserver.api.mcp import paging, tools
from cagserver.api.mcp.definitions import (
    ASK,
    MEDIA_TYPE,
    TOOLS,
    URI_PREFIX,
    failed_call,
    new_server,
)
from cagserver.app import queries
from cagserver.errors import CagError, NotFound, explained

T = TypeVar("T")
Call = ServerRequestContext[Any, Request]

_FAILURE = "cag.mcp_failure"
"""In the scope: a failure that left with HTTP 200, for the log and the metrics."""
_CHECKED_BY_THE_MIDDLEWARE = TransportSecuritySettings(enable_dns_rebinding_protection=False)


class McpReply(Response):
    """One request, on the SDK's stateless transport. Each reply is plain JSON."""

    def __init__(self, message: bytes) -> None:
        super().__init__()
        self._message = message

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        unread: list[Message] = [{"type": "http.request", "body": self._message}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_cache(message: Message) -> None:
            if context.start and message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-cag-cache"] = context.start.cache
            await send(message)

        # A manager for each request, so that no task of the SDK outlives it.
        manager = StreamableHTTPSessionManager(
            _SERVER,
            json_response=True,
            stateless=True,
            security_settings=_CHECKED_BY_THE_MIDDLEWARE,
            max_request_body_size=len(self._message) + 1,
        )
        async with manager.run():
            await manager.handle_request(scope, receive_again, send_with_cache)
        if failure := scope.get(_FAILURE):
            context.status = failure.status


async def _list_tools(call: Call, params: object) -> types.ListToolsResult:
    return types.ListToolsResult(tools=_tools_for(call))


async def _call_tool(call: Call, params: types.CallToolRequestParams) -> types.CallToolResult:
    if params.name not in tools.BY_NAME:
        names = ", ".join(tool.name for tool in _tools_for(call))
        raise _protocol_error(
            call, NotFound(f"No tool is named {params.name[:80]!r}. Use one of: {names}.")
        )
    request = _request(call)
    try:
        work = tools.BY_NAME[params.name](request, params.arguments or {})
        result = await _while_connected(request, work)
    except Exception as error:
        return failed_call(str(_noted(call, error)))
    # Some hosts show the model only the text, and others only the structured form.
    text = types.TextContent(text=to_json(result).decode())
    return types.CallToolResult(content=[text], structured_content=result)


async def _list_resources(
    call: Call, params: types.PaginatedRequestParams
) -> types.ListResourcesResult:
    request = _request(call)
    if _is_public(call):  # hosts ask unbidden, and take an error for a broken server
        return types.ListResourcesResult(resources=[])
    try:
        loaded = await queries.loaded_documents(service_of(request), principal_of(request))
        page, cursor = paging.page_of_list(loaded, params.cursor)
    except Exception as error:
        raise _protocol_error(call, error) from None
    resources = [
        types.Resource(
            uri=URI_PREFIX + quote(each.document.path),
            name=each.document.path,
            title=each.document.title or None,
            description=each.warning,
            mime_type=MEDIA_TYPE,
        )
        for each in page
    ]
    return types.ListResourcesResult(resources=resources, next_cursor=cursor)


async def _read_resource(
    call: Call, params: types.ReadResourceRequestParams
) -> types.ReadResourceResult:
    request = _request(call)
    try:
        if not params.uri.startswith(URI_PREFIX):
            raise NotFound(f"A document's URI is {URI_PREFIX} and then its path.")
        path = unquote(params.uri.removeprefix(URI_PREFIX))
        text = queries.read_document(service_of(request), principal_of(request), path).text
    except Exception as error:
        raise _protocol_error(call, error) from None
    contents = types.TextResourceContents(uri=params.uri, mime_type=MEDIA_TYPE, text=text)
    return types.ReadResourceResult(contents=[contents])


_SERVER = new_server(
    on_list_tools=_list_tools,
    on_call_tool=_call_tool,
    on_list_resources=_list_resources,
    on_read_resource=_read_resource,
)


def _request(call: Call) -> Request:
    assert call.request, "these handlers serve only HTTP"
    return call.request


def _is_public(call: Call) -> bool:
    return principal_of(_request(call)).role == "public"


def _tools_for(call: Call) -> list[types.Tool]:
    return [ASK] if _is_public(call) else TOOLS


def _noted(call: Call, error: Exception) -> CagError:
    failure = _request(call).scope[_FAILURE] = explained(error)
    return failure


def _protocol_error(call: Call, error: Exception) -> MCPError:
    return MCPError(**mcp_error(_noted(call, error)))


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """The SDK would run on for a client of the older protocol. And it cancels as AnyIO does, at
    every `await`, which would cut short the pipeline's cleaning up."""
    working, hanging_up = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hanging_up.cancel()
        if was_running := working.cancel():
            await asyncio.gather(working, return_exceptions=True)
    if was_running:
        raise CagError("The client has gone.", status=HUNG_UP)
    return working.result()
