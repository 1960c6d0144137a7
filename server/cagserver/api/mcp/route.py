"""`/mcp`, and the metadata that says where to sign in for it."""

import asyncio
from collections.abc import Callable
from functools import cache

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cagserver.api.http.bodies import check_values, read_bytes
from cagserver.api.http.errors import MCP_PATHS, error_response
from cagserver.api.http.middleware import service_of
from cagserver.api.mcp.authorization import METADATA_PATHS, resource_metadata
from cagserver.errors import BadRequest

router = APIRouter(include_in_schema=False)
metadata_router = APIRouter(include_in_schema=False)


@cache
def _load_sdk() -> Callable[[bytes], Response]:
    from cagserver.api.mcp.handlers import McpReply

    return McpReply


async def serve_mcp(request: Request) -> Response:
    if request.method != "POST":
        refusal = "This is an MCP endpoint with no sessions. POST one JSON-RPC message."
        response = error_response(BadRequest(refusal, status=405), request.scope)
        response.headers["Allow"] = "POST"
        return response
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise BadRequest("Send the header 'Content-Type: application/json'.", status=415)
    most = service_of(request).settings.max_body_bytes
    message = bytes(await read_bytes(request, most, "max_body_bytes"))
    await check_values(message)
    # The import takes long enough to hold up every other request.
    is_loaded = _load_sdk.cache_info().currsize
    reply = _load_sdk() if is_loaded else await asyncio.to_thread(_load_sdk)
    return reply(message)


async def serve_metadata(request: Request) -> Response:
    metadata = await resource_metadata(service_of(request), request.headers)
    return JSONResponse(metadata, headers={"Cache-Control": "no-store"})


for path in METADATA_PATHS:
    metadata_router.add_api_route(path, serve_metadata)
for path in MCP_PATHS:
    router.add_api_route(path, serve_mcp, methods=["POST", "GET", "PUT", "DELETE"])
