"""Which web sites may call the API from a browser: `cors_origins`, and each key's `origins`."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from cagserver.auth.principals import Principal
from cagserver.auth.tenants import Tenants
from cagserver.errors import Forbidden

_EXPOSED = (
    b"X-Cag-Cache, X-Cag-Mode, X-Cag-Corpus, X-Request-Id, Age, Retry-After, WWW-Authenticate"
)
_METHODS = ("GET", "POST", "PUT", "DELETE")


def preflight(app: ASGIApp, tenants: Tenants, headers: Headers) -> Response:
    """It carries no key, so any key's site passes. The request that follows is held to its own."""
    return CORSMiddleware(app, tenants.origins, _METHODS, ["*"]).preflight_response(headers)


def check_origin(principal: Principal, origin: str | None) -> None:
    """Only browsers send an origin, and other clients could send any that they liked."""
    allowed = principal.key and principal.key.origins
    if origin and allowed and not _is_among(origin, allowed):
        raise Forbidden("This key is not for this site. Add the site to the key's origins.")


def cors_headers(
    tenants: Tenants, principal: Principal | None, origin: str | None
) -> list[tuple[bytes, bytes]]:
    if principal is None:  # so that a site can read that its key is refused
        allowed: Collection[str] = tenants.origins
    else:
        allowed = (principal.key and principal.key.origins) or tenants.settings.cors_origins
    headers = [(b"vary", b"Origin")]
    if origin and _is_among(origin, allowed):
        headers.append((b"access-control-allow-origin", origin.encode("latin-1")))
        headers.append((b"access-control-expose-headers", _EXPOSED))
    return headers


def _is_among(origin: str, allowed: Collection[str]) -> bool:
    return origin in allowed or "*" in allowed
