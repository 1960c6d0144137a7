"""What every request passes: an id, the limits, the keyless guard, its principal, a log line."""

import ipaddress
import logging
import random
import re
import time
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cagserver import logs
from cagserver.api.http import access, origins
from cagserver.api.http.credentials import identify
from cagserver.api.http.errors import error_response, no_such_route, speaks_anthropic
from cagserver.api.http.visitors import visitor_of
from cagserver.api.mcp.authorization import challenge
from cagserver.app.service import Service
from cagserver.auth.principals import Principal
from cagserver.engines.fairness import within_share
from cagserver.errors import CagError, Forbidden, Overloaded, Unavailable, explained
from cagserver.prompt.events import Start
from cagserver.records.database import RecordsUnavailable

log = logging.getLogger("cagserver.request")

HUNG_UP = 499
_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_HOST = re.compile(r"(?:\[(.+)\]|([^:]+))(?::\d+)?")
_FROM_A_PROXY = frozenset(["forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"])
_POLLED = ("/healthz", "/readyz", "/metrics", "/admin/status", "/static/{path:path}", "/widget.js")
_UNLOGGED = (*_POLLED, "/v1/library", "/admin/library")


@dataclass(slots=True)
class RequestContext:
    """One request: the service for the routes, and what they learn of it for its log line."""

    service: Service
    id: str
    began: float
    origin: str | None
    status: int = 0
    principal: Principal | None = None
    tenant: str | None = None
    start: Start | None = None
    tokens: int | None = None
    body_bytes: int = 0
    counted_in: Counter[str] | None = None


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope["cag"]
    return context


def service_of(request: Request) -> Service:
    return context_of(request.scope).service


def principal_of(request: Request) -> Principal:
    principal = context_of(request.scope).principal
    assert principal, "an open route has none"
    return principal


@lru_cache(16)
def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _as_told_to(principal: Principal | None, error: Exception) -> CagError:
    """A failure of the records names a path or a host, which only the operator may see."""
    if isinstance(error, RecordsUnavailable) and not (principal and principal.role == "admin"):
        return Unavailable(
            "The records cannot be used just now. `cag status` tells the operator why."
        )
    return explained(error)


class RequestMiddleware:
    """Plain ASGI, since Starlette's `BaseHTTPMiddleware` would hide a client's hang-up."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._in_progress = 0
        self._public_in_progress: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, tenants = Headers(scope=scope), self._service.tenants
        origin = headers.get("origin")
        if origin and scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            return await origins.preflight(self._app, tenants, headers)(scope, receive, send)
        offered = headers.get("x-request-id", "")
        request_id = offered if _REQUEST_ID.fullmatch(offered) else random.randbytes(8).hex()
        context = RequestContext(self._service, request_id, time.perf_counter(), origin)
        scope["cag"] = context

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if speaks_anthropic(scope):
                    message["headers"].append((b"request-id", request_id.encode()))
                if context.principal:  # or a browser or a proxy would keep it for the next person
                    MutableHeaders(scope=message)["cache-control"] = "no-store"
                if tenants.origins and not access.is_file(scope["path"]):
                    message["headers"] += origins.cors_headers(tenants, context.principal, origin)
            await send(message)

        self._in_progress += 1
        try:
            self._admit(scope, headers)
            if not access.is_open(scope["path"]):
                await self._authenticate(scope, headers, context)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            context.status = HUNG_UP
        except Exception as error:
            response = error_response(_as_told_to(context.principal, error), scope)
            if response.status_code == 401 and self._service.settings.sign_in:
                response.headers["WWW-Authenticate"] = challenge(scope)
            if not context.status:
                await response(scope, receive, send_with_id)
        finally:
            self._in_progress -= 1
            self._record(scope, context)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        settings = self._service.settings
        if self._in_progress > settings.max_connections and scope["path"] not in _POLLED:
            raise Unavailable(
                f"{settings.max_connections} requests are in progress. Try again shortly; "
                "an operator can raise max_connections."
            )
        if not self._service.tenants.need_no_key:
            return
        # Any web page can make a browser call loopback, under its own name or from its own origin.
        host, origin = headers.get("host", ""), headers.get("origin")
        named = _HOST.fullmatch(host)
        is_local = named and is_loopback(named[1] or named[2]) and is_loopback(scope["client"][0])
        if not is_local or not _FROM_A_PROXY.isdisjoint(headers.keys()):
            raise Forbidden(
                "With no API key, this server answers only as localhost. "
                "Set CAG_API_KEY to use it under another name or through a proxy."
            )
        if origin is not None and origin not in (f"http://{host}", *settings.cors_origins):
            raise Forbidden(
                "With no API key, this server refuses other sites' pages. "
                "Add the site to cors_origins, or set CAG_API_KEY."
            )

    async def _authenticate(self, scope: Scope, headers: Headers, context: RequestContext) -> None:
        """Before any body is read."""
        role = access.role_needed(scope["method"], scope["path"])
        principal = context.principal = await identify(self._service, headers, role or "reader")
        if role is None:
            raise no_such_route(scope)
        if role == "admin" or role == "metrics":
            return
        context.tenant = principal.current_tenant("public").name
        origins.check_origin(principal, context.origin)
        principal.current_tenant(role)
        self._take_a_place(context, context.tenant, principal.role == "public")
        # The widget asks what is kept whenever it is opened, and that is no question.
        if principal.key and principal.key.is_limited and scope["path"] != "/v1/privacy":
            await self._service.rates.count(principal.key, self._visitor(scope, headers, principal))

    def _visitor(self, scope: Scope, headers: Headers, principal: Principal) -> str:
        if principal.role != "public":
            return ""
        proxies = self._service.settings.trusted_proxies
        return visitor_of(scope["client"][0], headers.getlist("x-forwarded-for"), proxies)

    def _take_a_place(self, context: RequestContext, tenant: str, is_public: bool) -> None:
        """Among the requests in progress, until `_record`."""
        settings = self._service.settings
        if is_public:
            held = self._public_in_progress
            has_room = within_share(held, tenant, max(1, settings.max_connections // 4))
        else:
            held = self._service.activity.in_progress
            share = max(1, settings.max_connections // 2)
            has_room = held[tenant] < share or len(settings.tenants) <= 1
        if not has_room:
            whose = "This site" if is_public else "This tenant"
            raise Overloaded(f"{whose} has {held[tenant]} requests in progress. Try again shortly.")
        held[tenant] += 1
        context.counted_in = held

    def _record(self, scope: Scope, context: RequestContext) -> None:
        if context.tenant and context.counted_in:
            context.counted_in[context.tenant] -= 1
        if context.tenant and context.body_bytes:
            self._service.activity.body_bytes[context.tenant] -= context.body_bytes
        is_stranger = context.principal is None and not access.is_open(scope["path"])
        is_probe = context.status == 405  # MCP clients try a GET each time they connect
        if context.status >= 400 and not is_probe and (context.tenant or is_stranger):
            self._service.activity.refused(context.tenant or "", context.status)
        key = context.principal and context.principal.name
        if context.tenant and key:
            self._service.activity.by_key[context.tenant, key, context.status] += 1
        # The route's pattern, never the path: that is the client's text, and may hold anything.
        route = getattr(scope.get("route"), "path", "-")
        if (route in _UNLOGGED and context.status != 401) or not log.isEnabledFor(logging.INFO):
            return
        fields = {
            "id": context.id,
            "method": scope["method"],
            "route": route,
            "status": context.status,
            "ms": round((time.perf_counter() - context.began) * 1000, 1),
            "tenant": context.tenant,
            "key": key,
            "cache": context.start and context.start.cache,
            "mode": context.start and context.start.mode,
            "tokens": context.tokens,
        }
        logs.write(self._service.settings.log_format, "info", "request", fields)
