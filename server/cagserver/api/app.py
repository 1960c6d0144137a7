"""The FastAPI application: its routes, its guards and its OpenAPI description."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from cagserver import __version__
from cagserver.api import admin, chats, documents, feedback, monitoring, page, sign_in
from cagserver.api.anthropic import messages
from cagserver.api.http.access import is_open
from cagserver.api.http.bodies import DESCRIBED, SCHEMAS
from cagserver.api.http.errors import ErrorBody, error_response, no_such_route
from cagserver.api.http.middleware import RequestMiddleware
from cagserver.api.mcp import route as mcp
from cagserver.api.openai import chat, responses
from cagserver.app.service import Service
from cagserver.errors import BadRequest


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: the bodies and keys that routes read for themselves."""
        if self.openapi_schema is not None:
            return self.openapi_schema
        schema = super().openapi()
        _, bodies = models_json_schema(
            [(body, "validation") for body in DESCRIBED], ref_template=SCHEMAS + "{model}"
        )
        schema["components"]["schemas"] |= bodies["$defs"]
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if is_open(path) else [{"key": []}]
        return schema


class _Direct:
    """Calls endpoints that take the request and return the response. They use none of FastAPI's
    layers for parameters, dependencies and exceptions, which would double a cache hit's time."""

    def __init__(self, app: ASGIApp, routes: list[BaseRoute]) -> None:
        self._app = app
        self._routes = {route.path: route for route in routes if isinstance(route, Route)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and (route := self._routes.get(scope["path"])):
            scope["route"] = route
            response = await route.endpoint(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def create_app(service: Service) -> ASGIApp:
    app = _App(
        title="cagserver",
        version=__version__,
        docs_url=None,  # both viewers load their scripts from other hosts
        redoc_url=None,
        servers=[{"url": "."}],  # right under any sub-path
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={"default": {"model": ErrorBody, "description": "A refusal or a failure"}},
        exception_handlers={
            HTTPException: _no_such_route,
            RequestValidationError: _bad_parameter,
            Exception: _leave_to_the_middleware,
        },
    )
    asking = (chat, responses, messages, mcp)
    for routes in (*asking, documents, feedback, chats, admin, monitoring, sign_in, page):
        app.include_router(routes.router)
    app.include_router(mcp.metadata_router)
    direct = [route for each in asking for route in each.router.routes]
    return RequestMiddleware(_Direct(app, direct), service)


async def _leave_to_the_middleware(request: Request, error: Exception) -> Response:
    raise error


async def _no_such_route(request: Request, refusal: HTTPException) -> Response:
    error = no_such_route(request.scope)
    error.status = refusal.status_code
    response = error_response(error, request.scope)
    response.headers.update(refusal.headers or {})
    return response


async def _bad_parameter(request: Request, invalid: RequestValidationError) -> Response:
    first = invalid.errors()[0]
    param = str(first["loc"][-1])
    return error_response(BadRequest(f"{param}: {first['msg']}.", param=param), request.scope)
