"""Failures in JSON-RPC's shape, the only one whose message an MCP client shows."""

from typing import Any

PATHS = ("/mcp", "/mcp/")
_INVALID_PARAMS, _INTERNAL_ERROR = -32602, -32603
_CODES = {400: _INVALID_PARAMS, 404: _INVALID_PARAMS, 500: _INTERNAL_ERROR}


def code_of(status: int) -> int:
    """Where MCP has no code, the HTTP status serves: it lies outside the reserved range."""
    return _CODES.get(status, status)


def error_body(status: int, message: str) -> dict[str, Any]:
    """For a request whose message has not been read, so that its id is not known."""
    return {"jsonrpc": "2.0", "id": None, "error": {"code": code_of(status), "message": message}}
