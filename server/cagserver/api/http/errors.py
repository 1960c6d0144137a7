"""Every failure leaves in OpenAI's error shape."""

from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse
from starlette.types import Scope

from cagserver.errors import CagError, NotFound

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


def error_body(error: CagError) -> dict[str, Any]:
    general = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, general)
    message = str(error).encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: CagError) -> JSONResponse:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error_body(error), error.status, headers)


def no_such_route(scope: Scope) -> NotFound:
    return NotFound(
        f"{scope['method']} {scope['path'][:200]} is not served here. "
        "Chat is at POST /v1/chat/completions, and /openapi.json lists every route."
    )
