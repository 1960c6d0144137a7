"""From a request's key, access token or session cookie to its principal."""

from starlette.datastructures import Headers

from cagserver.api.http.cookies import session_token
from cagserver.app.service import Service
from cagserver.auth.principals import SESSION_ENDED, Principal, Role, authenticate, authorize
from cagserver.errors import Unauthorized


async def identify(service: Service, headers: Headers, needed: Role) -> Principal:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    # Anthropic's clients may send both, and then the second is often their key for Anthropic.
    bearer = key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")
    try:
        return authenticate(service.tenants, bearer, needed)
    except Unauthorized:
        if not (service.settings.sign_in and (sign_in := service.sign_in)):
            raise
        if bearer and bearer.count(".") == 2:
            person = await sign_in.bearer_of(bearer)
        elif bearer or (token := session_token(headers)) is None:
            raise
        elif found := await sign_in.sessions.find(token):
            person = found
        else:
            raise Unauthorized(SESSION_ENDED) from None
    return authorize(service.tenants, person, headers.get("x-cag-tenant"), needed)
