"""Who asks, for which tenant, in what role."""

import time
from dataclasses import dataclass
from typing import Literal, get_args

from cagserver.auth.groups import Person
from cagserver.auth.tenants import Tenant, Tenants
from cagserver.errors import BadRequest, Forbidden, Unauthorized
from cagserver.keys import KeyEntry, TenantRole, key_hash

Role = Literal[TenantRole, "metrics", "admin"]
_RANKS: dict[Role, int] = {role: rank for rank, role in enumerate(get_args(TenantRole))}
_NOT_VALID = "This API key is not valid. Ask the operator for a current one."
SESSION_ENDED = "This session has ended. Sign in again."


@dataclass(frozen=True, slots=True)
class Principal:
    """Has a key or is a person, or neither: an operator's key, or a server that needs none."""

    role: Role
    tenant: Tenant | None = None
    """None for an operator."""
    key: KeyEntry | None = None
    person: Person | None = None

    @property
    def name(self) -> str | None:
        """For logs and metrics, which name no person."""
        return self.key.name if self.key else "signed-in" if self.person else None

    def current_tenant(self, needed: TenantRole = "reader") -> Tenant:
        """Refuses a lesser role. Ask again before anything is sent, as a key may be revoked or a
        session end while its request runs."""
        role = self.tenant.role_of(self.key or self.person) if self.tenant else None
        if self.tenant is None or role is None:
            raise Unauthorized(SESSION_ENDED if self.person else _NOT_VALID)
        for held in (self.role, role):
            if _RANKS[held] < _RANKS[needed]:
                raise self._refusal(needed, held)
        return self.tenant

    def _refusal(self, needed: TenantRole, held: Role) -> Forbidden:
        holder = "this key" if self.key else "a caller without a key"
        fix = f"make a key with `cag key new --role {needed}`"
        if self.person:
            holder, fix = "this account", "add one of its groups to editor_groups"
        return Forbidden(
            f"This needs the {needed} role, and {holder} has the {held} role. "
            f"The operator can {fix}."
        )


def authenticate(tenants: Tenants, key: str | None, needed: Role) -> Principal:
    """An operator's key opens no tenant's documents, and a tenant's key no operator's route."""
    hashed = key_hash(key) if key else None
    if needed == "admin" or needed == "metrics":
        role = tenants.operator_role(hashed)
        if role is None or role not in ("admin", needed):
            raise Unauthorized(
                "This route needs the admin key: CAG_ADMIN_KEY, or admin.key in the state folder."
            )
        return Principal(role)
    if (tenant := tenants.opened_by(hashed)) is None:
        raise Unauthorized(
            _NOT_VALID if key else "An API key is needed. Send it as 'Authorization: Bearer KEY'."
        )
    entry = tenant.key(hashed)
    if entry and entry.valid_until < time.time():
        raise Unauthorized(
            f"This API key expired on {entry.expires:%Y-%m-%d}. Ask the operator for a new one."
        )
    return Principal(entry.role if entry else "reader", tenant, entry)


def authorize(tenants: Tenants, person: Person, chosen: str | None, needed: Role) -> Principal:
    """`chosen` names a tenant. Being an admin opens none."""
    if needed == "admin" or needed == "metrics":
        if not person.is_admin:
            raise Forbidden("This route is for the operator, and the groups in admin_groups.")
        return Principal("admin", person=person)
    own = person.tenants
    if not own:
        raise Forbidden("None of this account's groups has access to documents here.")
    if not chosen and len(own) > 1:
        message = f"Send the header X-Cag-Tenant with one of: {', '.join(own)}."
        raise BadRequest(message, code="tenant_not_chosen")
    tenant = tenants.get(chosen or own[0])
    if tenant is None or (role := tenant.role_of(person)) is None:
        raise Forbidden(f"This account has no such tenant. It has: {', '.join(own)}.")
    return Principal(role, tenant, person=person)
