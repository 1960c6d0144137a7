"""Every failure leaves in OpenAI's error shape, or in Anthropic's or MCP's for their clients."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel
from starlette.responses import JSONResponse
from starlette.types import Scope

from cagserver.errors import CagError, ContextTooLong, NotFound

MCP_PATHS = ("/mcp", "/mcp/")

_INVALID_PARAMS, _INTERNAL_ERROR = -32602, -32603
_MCP_CODES = {400: _INVALID_PARAMS, 404: _INVALID_PARAMS, 500: _INTERNAL_ERROR}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str
    details: dict[Literal["error_code"], str]


class AnthropicErrorBody(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail


def error_body(error: CagError) -> dict[str, Any]:
    general = "server_error" if error.status >= 500 else "invalid_request_error"
    kind, message = _TYPES.get(error.status, general), _message(error)
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error_body(error: CagError) -> dict[str, Any]:
    general = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_TYPES.get(error.status, general)
    # Agents look for these words, and then shorten their history.
    message = "prompt is too long: " * isinstance(error, ContextTooLong) + _message(error)
    details = {"error_code": error.code}
    return {"type": "error", "error": {"type": kind, "message": message, "details": details}}


def mcp_error(error: CagError) -> dict[str, Any]:
    """Where MCP has no code, the HTTP status serves: it lies outside the reserved range."""
    return {"code": _MCP_CODES.get(error.status, error.status), "message": _message(error)}


def speaks_anthropic(scope: Mapping[str, Any]) -> bool:
    """Its SDKs name their version on every route. A request refused early may have no path yet."""
    return f"{scope.get('path')}/".startswith("/v1/messages/") or any(
        name == b"anthropic-version" for name, _ in scope.get("headers", ())
    )


def error_response(error: CagError, scope: Mapping[str, Any]) -> JSONResponse:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if scope.get("path") in MCP_PATHS:
        # The only shape whose message an MCP client shows. The request's id has not been read.
        body: dict[str, Any] = {"jsonrpc": "2.0", "id": None, "error": mcp_error(error)}
    else:
        body = anthropic_error_body(error) if speaks_anthropic(scope) else error_body(error)
    return JSONResponse(body, error.status, headers)


def no_such_route(scope: Scope) -> NotFound:
    chat = "/v1/messages" if speaks_anthropic(scope) else "/v1/chat/completions"
    is_completion = scope["path"].rstrip("/").endswith("/v1/completions")
    hint = " In LlamaIndex, pass is_chat_model=True." if is_completion else ""
    return NotFound(
        f"{scope['method']} {scope['path'][:200]} is not served here. "
        f"Chat is at POST {chat}, and /openapi.json lists every route.{hint}"
    )


def _message(error: CagError) -> str:
    return str(error).encode(errors="replace").decode()
