"""The authorization code flow with PKCE, and access tokens. Both end in a `Person`."""

import asyncio
import hmac
import secrets
import time
from typing import NamedTuple

from cagserver.auth.groups import GUID, Grant, Person
from cagserver.auth.sign_in.claims import Claims, groups_of, has_too_many_groups, name_of
from cagserver.auth.sign_in.provider import Provider
from cagserver.auth.sign_in.sessions import Sessions
from cagserver.auth.tenants import Tenants
from cagserver.errors import Forbidden, Unauthorized
from cagserver.keys import key_hash
from cagserver.records.database import Records
from cagserver.settings import revealed

_TO_FINISH_SECONDS = 600
"""Clients use an access token to its last second. The answer that it began may run on."""
_TOO_MANY_GROUPS = (
    "This account is in too many groups for a token to list them. The operator can have the "
    "provider send only the groups that are assigned to this application."
)


class _Attempt(NamedTuple):
    """All follows from one secret in the browser's cookie, so any server can finish a sign-in,
    and none keeps anything for a stranger who begins one."""

    state: str
    nonce: str
    verifier: str

    @classmethod
    def of(cls, secret: str) -> "_Attempt":
        return cls(
            *(hmac.new(secret.encode(), n.encode(), "sha256").hexdigest() for n in cls._fields)
        )


class SignIn:
    def __init__(self, tenants: Tenants, records: Records) -> None:
        self._tenants = tenants
        self._provider: Provider | None = None
        self._redeeming = asyncio.Semaphore(8)
        """A stranger can bring made-up codes, and each is a call to the provider."""
        self.sessions = Sessions(records, tenants)

    @property
    def faults(self) -> list[str | None]:
        is_on = self._tenants.settings.sign_in is not None
        return [self.sessions.fault, self.provider.fault if is_on else None]

    @property
    def provider(self) -> Provider:
        """By the settings as they are now."""
        settings, provider = self._tenants.settings, self._provider
        if settings.sign_in is None:
            raise Unauthorized("Sign-in has been turned off.")
        secret = revealed(settings.sign_in_secret)
        if provider is None or (provider.settings, provider.secret) != (settings.sign_in, secret):
            provider = self._provider = Provider(settings.sign_in, secret)
        return provider

    async def upkeep(self) -> None:
        await self.sessions.upkeep()
        if self._tenants.settings.sign_in:
            await self.provider.upkeep()

    async def begin(self, redirect_uri: str, *, afresh: bool) -> tuple[str, str]:
        """Where to send the browser, and a secret for it to bring back.

        With `afresh`, the provider asks who is there even if it remembers someone.
        """
        secret = secrets.token_urlsafe(32)
        url = await self.provider.authorization_url(
            redirect_uri, *_Attempt.of(secret), afresh=afresh
        )
        return url, secret

    def began_with(self, secret: str, state: str) -> bool:
        return hmac.compare_digest(_Attempt.of(secret).state.encode(), state.encode())

    async def finish(self, secret: str, code: str, redirect_uri: str) -> Person:
        provider, attempt = self.provider, _Attempt.of(secret)
        async with self._redeeming:
            claims, access_token = await provider.redeem(
                code, redirect_uri, attempt.nonce, attempt.verifier
            )
        claims = {**claims, **await self._left_out(provider, claims, access_token)}
        return self._person(provider, claims, time.time() + 3600 * provider.settings.session_hours)

    async def bearer_of(self, access_token: str) -> Person:
        provider = self.provider
        claims = await provider.access_claims(access_token)
        if has_too_many_groups(claims) and "groups" in provider.settings.groups_claim:
            raise Forbidden(_TOO_MANY_GROUPS)
        return self._person(provider, claims, claims["exp"] + _TO_FINISH_SECONDS)

    async def _left_out(self, provider: Provider, claims: Claims, access_token: str) -> Claims:
        """What the ID token lacks, and the provider tells if it is asked."""
        mapped = {grant.group for grant in self._tenants.grants}
        missing = [name for name in provider.settings.groups_claim if name not in claims]
        if has_too_many_groups(claims) and "groups" in missing:
            ids = sorted(filter(GUID.fullmatch, mapped))
            if not ids or (groups := await provider.member_groups(access_token, ids)) is None:
                raise Forbidden(_TOO_MANY_GROUPS)
            return {"groups": groups}
        # Okta keeps both groups and verification for its user info.
        is_unverified = "email_verified" not in claims
        if not missing and not (is_unverified and any("@" in group for group in mapped)):
            return {}
        info = await provider.user_info(access_token, claims["sub"])
        if is_unverified and "email" in info:
            missing += ["email", "email_verified"]
        return {name: info.get(name) for name in missing}

    def _person(self, provider: Provider, claims: Claims, expires: float) -> Person:
        issuer, groups = provider.settings.issuer, groups_of(claims, provider.settings.groups_claim)
        grants: frozenset[Grant] = frozenset(
            each for each in self._tenants.grants if each.issuer == issuer and each.group in groups
        )
        if not grants:
            named = sum("@" not in group for group in groups)
            raise Forbidden(
                f"{name_of(claims)} is in no group that has access here. Ask whoever runs this "
                f"server. {'' if named else 'The provider named no groups at all.'}".strip()
            )
        return Person(key_hash(f"{issuer} {claims['sub']!a}"), name_of(claims), grants, expires)
