"""From a request's key, access token or session cookie to its principal."""

from typing import Literal, NamedTuple

from starlette.datastructures import Headers
from starlette.responses import Response

from cagserver.app.service import Service
from cagserver.auth.principals import SESSION_ENDED, Principal, Role, authenticate, authorize
from cagserver.errors import Forbidden, Unauthorized

_HOST_ONLY = "__Host-"
"""Browsers let no other host of the same domain set a cookie whose name begins so."""


class Cookie(NamedTuple):
    name: str
    same_site: Literal["lax", "strict"]

    def name_for(self, page: str) -> str:
        """`page` is the web page's address, as the browser knows it."""
        owns_the_host = page.startswith("https:") and _path(page) == "/"
        return _HOST_ONLY + self.name if owns_the_host else self.name

    def read(self, headers: Headers) -> tuple[str, str] | None:
        """Its name and value. Of several, the first is the one whose path is nearest."""
        sent = ";".join(headers.getlist("cookie")).split(";")
        pairs = [each.strip().partition("=") for each in sent]
        for wanted in (_HOST_ONLY + self.name, self.name):
            for name, _, value in pairs:
                if name == wanted:
                    return name, value
        return None

    def write(self, response: Response, page: str, value: str, seconds: float) -> None:
        response.set_cookie(
            self.name_for(page),
            value,
            max_age=int(seconds),
            path=_path(page),
            secure=page.startswith("https:"),
            httponly=True,
            samesite=self.same_site,
        )

    def clear(self, response: Response, page: str) -> None:
        self.write(response, page, "", 0)


def _path(page: str) -> str:
    return "/" + page.split("/", 3)[3]


SESSION = Cookie("cag_session", "strict")
ATTEMPT = Cookie("cag_sign_in", "lax")
"""Lax, as it must come back with the browser from the provider's site."""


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


def session_token(headers: Headers) -> str | None:
    """The name is part of it, so that a token is no use under the less guarded name."""
    if (found := SESSION.read(headers)) is None:
        return None
    refuse_other_sites(headers)
    return "=".join(found)


def refuse_other_sites(headers: Headers) -> None:
    """`SameSite` lets the domain's other hosts and ports through, so the browser is asked too."""
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site is not None:
        is_ours = site in ("same-origin", "none")
    else:  # on plain HTTP, browsers send only the origin
        is_ours = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_ours:
        raise Forbidden("A session is for this server's own page. From another site, use a key.")
