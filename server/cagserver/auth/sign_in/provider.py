"""Calls to the OpenID provider, and the checks of what it signs."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any
from urllib.parse import urljoin

from authlib.integrations.httpx_client import AsyncOAuth2Client, OAuthError
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from httpx2 import HTTPError, HTTPStatusError, InvalidURL, create_ssl_context
from joserfc import jwt
from joserfc.errors import BadSignatureError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry
from pydantic import BaseModel

from cagserver.auth.sign_in.claims import GOOGLE, Claims, is_access_token
from cagserver.errors import Unauthorized, Unavailable, first_line
from cagserver.settings import SignInSettings

_DEADLINE_SECONDS = 8
_KEYS_LAST_SECONDS = 600
_RETRY_SECONDS = 15
_SOONEST_SECONDS = 2
"""Between two fetches that strangers can cause, with a made-up token or a click on Sign in."""
_CLOCKS_DIFFER_SECONDS = 60
_GROUPS_AT_ONCE = 20
_PUBLIC_KEY_ONLY = JWSRegistry(
    algorithms=[kind + bits for kind in ("RS", "PS", "ES") for bits in ("256", "384", "512")],
    strict_check_header=False,
)
_tls = cache(create_ssl_context)
"""Reading the certificates for each call would hold up every request."""


class Metadata(BaseModel):
    """What we use of the provider's discovery document."""

    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    scopes_supported: list[str] = []
    token_endpoint_auth_methods_supported: list[str] = ["client_secret_basic"]
    msgraph_host: str | None = None
    """Only Entra has it."""

    @property
    def issuers(self) -> list[str]:
        return list(GOOGLE) if self.issuer in GOOGLE else [self.issuer]

    @property
    def usual_scopes(self) -> list[str]:
        """Okta sends groups only for their scope, and Keycloak refuses a scope that it lacks."""
        scopes = ["openid", "profile", "email"]
        scopes += ["groups"] if "groups" in self.scopes_supported else []
        return scopes + (["User.Read"] if self.msgraph_host else [])


class Provider:
    def __init__(self, settings: SignInSettings, secret: str | None) -> None:
        self.settings, self.secret = settings, secret
        self.fault: str | None = None
        self._metadata: Metadata | None = None
        self._keys = KeySet([])
        self._tried_at = -math.inf
        self._fetching = asyncio.Lock()

    async def upkeep(self) -> None:
        """So that a key that the provider has withdrawn stops working, and status shows faults."""
        await self._fetch(_RETRY_SECONDS if self.fault else _KEYS_LAST_SECONDS)

    async def metadata(self) -> Metadata:
        """The last good one serves while the provider is down, as do its keys."""
        if self._metadata is None:
            await self._fetch(_SOONEST_SECONDS)
        if self._metadata is None:
            raise Unavailable(str(self.fault))
        return self._metadata

    async def authorization_url(
        self, redirect_uri: str, state: str, nonce: str, verifier: str, *, afresh: bool
    ) -> str:
        await self._fetch(_SOONEST_SECONDS)
        if self.fault:  # better said here than by the browser's own error page
            raise Unavailable(self.fault)
        metadata = await self.metadata()
        ask_who = "select_account" if metadata.issuer in GOOGLE else "login"
        return prepare_grant_uri(
            metadata.authorization_endpoint,
            self.settings.client_id,
            "code",
            redirect_uri,
            list(dict.fromkeys(["openid", *(self.settings.scopes or metadata.usual_scopes)])),
            state,
            nonce=nonce,
            code_challenge=create_s256_code_challenge(verifier),
            code_challenge_method="S256",
            prompt=ask_who if afresh else None,
        )

    async def redeem(
        self, code: str, redirect_uri: str, nonce: str, verifier: str
    ) -> tuple[Claims, str]:
        """The ID token's claims, and an access token for asking the provider more."""
        metadata = await self.metadata()
        takes_basic = "client_secret_basic" in metadata.token_endpoint_auth_methods_supported
        method = "client_secret_basic" if takes_basic else "client_secret_post"
        async with self._client(
            token_endpoint_auth_method=method if self.secret else "none"
        ) as http:
            tokens = await http.fetch_token(
                metadata.token_endpoint,
                code=code,
                redirect_uri=redirect_uri,
                code_verifier=verifier,
            )
        access_token = str(tokens.get("access_token"))
        ours = {"nonce": nonce, "client_id": self.settings.client_id, "access_token": access_token}
        try:
            token = await self._verified(str(tokens.get("id_token")), refetch_after=0)
            claims = CodeIDToken(
                token.claims, token.header, {"iss": {"values": metadata.issuers}}, ours
            )
            claims.validate(leeway=_CLOCKS_DIFFER_SECONDS)
        except (JoseError, ValueError) as error:
            raise Unauthorized(f"The provider's ID token is not valid ({_cause(error)}).") from None
        return claims, access_token

    async def access_claims(self, bearer: str) -> Claims:
        issuers = (await self.metadata()).issuers
        required = jwt.JWTClaimsRegistry(
            leeway=_CLOCKS_DIFFER_SECONDS,
            iss={"essential": True, "values": issuers},
            aud={"essential": True, "value": self.settings.audience or self.settings.client_id},
            exp={"essential": True},
            # Keycloak may leave it out. All such tokens would be one person, with one's chats.
            sub={"essential": True},
        )
        try:
            token = await self._verified(bearer, refetch_after=_SOONEST_SECONDS)
            required.validate(token.claims)
        except (JoseError, ValueError, TypeError, RecursionError) as error:
            raise Unauthorized(f"This access token is not valid here ({_cause(error)}).") from None
        if token.claims["exp"] <= time.time():
            raise Unauthorized("This access token has expired. Get a new one.")
        if not is_access_token(token.header, token.claims):
            raise Unauthorized("This is not an access token. Send one, not the ID token.")
        return token.claims

    async def user_info(self, access_token: str, subject: str) -> Claims:
        if (endpoint := (await self.metadata()).userinfo_endpoint) is None:
            return {}
        async with self._client(access_token) as http:
            info = dict((await http.get(endpoint)).raise_for_status().json())
        if info.get("sub") != subject:
            raise Unauthorized("The provider's user info is about someone else.")
        return info

    async def member_groups(self, access_token: str, ids: Sequence[str]) -> list[str] | None:
        """Which of the groups the person is in, by Microsoft Graph. None unless it is Entra."""
        metadata = await self.metadata()
        if not (metadata.msgraph_host and metadata.userinfo_endpoint):
            return None
        # Entra's user info is a part of Graph. The token's own link may be to a retired API.
        url = urljoin(metadata.userinfo_endpoint, "/v1.0/me/checkMemberGroups")
        found: list[str] = []
        async with self._client(access_token) as http:
            for start in range(0, len(ids), _GROUPS_AT_ONCE):
                reply = await http.post(
                    url, json={"groupIds": ids[start : start + _GROUPS_AT_ONCE]}
                )
                found += reply.raise_for_status().json()["value"]
        return found

    async def _verified(self, token: str, refetch_after: float) -> jwt.Token:
        try:
            return jwt.decode(token, self._keys, registry=_PUBLIC_KEY_ONLY)
        except (InvalidKeyIdError, BadSignatureError):
            await self._fetch(refetch_after)  # the provider may have changed its keys
            return jwt.decode(token, self._keys, registry=_PUBLIC_KEY_ONLY)

    async def _fetch(self, unless_within: float) -> None:
        async with self._fetching:
            if time.monotonic() - self._tried_at < unless_within:
                return
            try:
                (self._metadata, self._keys), self.fault = await self._discover(), None
            except Unavailable as error:
                self.fault = str(error)
            self._tried_at = time.monotonic()

    async def _discover(self) -> tuple[Metadata, KeySet]:
        issuer = self.settings.issuer
        async with self._client() as http:

            async def get(url: str) -> Any:
                reply = await http.request("GET", url, withhold_token=True)
                return reply.raise_for_status().json()

            metadata = Metadata(**await get(f"{issuer}/.well-known/openid-configuration"))
            if metadata.issuer.rstrip("/") != issuer:
                raise Unavailable(
                    f"The sign-in provider calls itself {metadata.issuer[:200]}, not {issuer}. "
                    "Correct sign_in.issuer; for Entra it holds the directory's id."
                )
            return metadata, KeySet.import_key_set(await get(metadata.jwks_uri))

    @asynccontextmanager
    async def _client(
        self, access_token: str | None = None, **options: Any
    ) -> AsyncIterator[AsyncOAuth2Client]:
        """Turns every failure of the provider into one of ours."""
        token = {"access_token": access_token, "token_type": "Bearer"} if access_token else None
        http = AsyncOAuth2Client(
            self.settings.client_id,
            self.secret,
            token=token,
            timeout=None,
            verify=_tls(),
            **options,
        )
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS), http:
                yield http
        except OAuthError as error:
            advice = " Check CAG_SIGN_IN_SECRET." if error.error == "invalid_client" else ""
            raise Unauthorized(f"The provider refused ({first_line(error)}).{advice}") from None
        except HTTPStatusError as error:
            status, path = error.response.status_code, error.request.url.path
            raise self._failing(f"answers {path} with HTTP {status}") from None
        except (HTTPError, InvalidURL, OSError) as error:
            raise self._failing(f"cannot be reached ({_cause(error)})") from None
        except (ValueError, TypeError, KeyError, JoseError):
            raise self._failing("gave an answer that is not OpenID Connect") from None

    def _failing(self, how: str) -> Unavailable:
        return Unavailable(f"The sign-in provider {self.settings.issuer} {how}.")


def _cause(error: Exception) -> str:
    return first_line(error).rstrip(": ") or type(error).__name__
