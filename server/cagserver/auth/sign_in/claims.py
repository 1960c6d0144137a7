"""What a provider's claims say of a person. They have been verified by now."""

from collections.abc import Iterable, Mapping
from typing import Any

from cagserver.auth.groups import spelt

Claims = Mapping[str, Any]

GOOGLE = ("https://accounts.google.com", "accounts.google.com")
"""Its tokens name the issuer either way."""


def groups_of(claims: Claims, names: Iterable[str]) -> set[str]:
    """Those in the named claims, and a verified address as `ann@example.com` and `@example.com`."""
    listed: list[object] = []
    for name in names:
        value = claims.get(name)
        listed += value if isinstance(value, list) else [value]
    groups = {spelt(group) for group in listed if isinstance(group, str)}
    # Whoever may name a group must not thereby pass for a person, or join a domain.
    return {f"group:{group}" if "@" in group else group for group in groups} | _addresses(claims)


def _addresses(claims: Claims) -> set[str]:
    address = claims.get("email")
    if claims.get("email_verified") not in (True, "true") or not isinstance(address, str):
        return set()
    mailbox, _, domain = address.rpartition("@")
    if not mailbox or mailbox.lower().startswith(("@", "/", "group:")):
        return set()
    if claims.get("iss") in GOOGLE and domain.lower() != "gmail.com":
        # A private Google account can be made with a work address, and outlives the job.
        domain = str(claims.get("hd") or "")
    return {spelt(address), spelt(f"@{domain}")} if domain else set()


def has_too_many_groups(claims: Claims) -> bool:
    """Beyond 200 groups, Entra lists none."""
    elsewhere = claims.get("_claim_names")
    return bool(claims.get("hasgroups")) or (isinstance(elsewhere, dict) and "groups" in elsewhere)


def is_access_token(header: Claims, claims: Claims) -> bool:
    """An ID token has the same issuer and may have the same audience, but grants no access."""
    if claims.get("iss") in GOOGLE:  # whose only JWTs are ID tokens, and some have no nonce
        return False
    if "typ" in claims:  # Keycloak's
        return bool(claims["typ"] == "Bearer")
    says_so = str(header.get("typ")).lower().endswith("at+jwt") or claims.keys() & {"scp", "scope"}
    return bool(says_so or not claims.keys() & {"nonce", "at_hash", "c_hash", "events"})


def name_of(claims: Claims) -> str:
    """For the page to show."""
    names = (claims.get(each) for each in ("email", "preferred_username", "name", "sub"))
    return next((name[:100] for name in names if isinstance(name, str) and name), "")
