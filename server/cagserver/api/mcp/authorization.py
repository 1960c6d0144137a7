"""How an agent finds the sign-in provider: protected-resource metadata, by RFC 9728."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Scope

from cagserver.api.http.errors import MCP_PATHS
from cagserver.app.service import Service
from cagserver.errors import NotFound, Unavailable

METADATA_PATHS = (
    "/.well-known/oauth-protected-resource/mcp",
    "/.well-known/oauth-protected-resource",
)


def challenge(scope: Scope) -> str:
    """The `WWW-Authenticate` header of a server with sign-in."""
    if scope["path"] not in MCP_PATHS:
        return "Bearer"
    return f'Bearer resource_metadata="{_own_url(Headers(scope=scope))}{METADATA_PATHS[0]}"'


async def resource_metadata(service: Service, headers: Headers) -> dict[str, Any]:
    if not ((settings := service.settings.sign_in) and service.sign_in):
        raise NotFound(
            "This server has no sign-in. If it needs a key, send 'Authorization: Bearer KEY'."
        )
    issuer, scopes = settings.issuer, list(settings.agent_scopes)
    with suppress(Unavailable):
        # Clients compare the issuer exactly, and the setting has lost any final slash.
        published = await service.sign_in.provider.metadata()
        issuer, scopes = published.issuer, scopes or published.usual_scopes
    return {
        "resource": f"{_own_url(headers)}/mcp",
        "authorization_servers": [issuer],
        "bearer_methods_supported": ["header"],
    } | ({"scopes_supported": scopes} if scopes else {})


def _own_url(headers: Headers) -> str:
    """As the client knows it. Anyone may send these headers, so this goes only back to the sender,
    and no token is checked against it."""

    def forwarded(name: str) -> str:
        return headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()

    scheme = "https" if forwarded("proto").lower() == "https" else "http"
    host = quote(forwarded("host") or headers.get("host", ""), safe=":[]")
    prefix = quote(forwarded("prefix").strip("/"), safe="/%+@=")
    return f"{scheme}://{host}/{prefix}".rstrip("/")
