"""Who asks, for which tenant, in what role."""

from dataclasses import dataclass
from typing import Literal

from cagserver.auth.tenants import Tenant, Tenants
from cagserver.errors import Unauthorized
from cagserver.keys import key_hash

Role = Literal["reader", "metrics", "admin"]
_NOT_VALID = "This API key is not valid. Ask the operator for a current one."


@dataclass(frozen=True, slots=True)
class Principal:
    role: Role
    tenant: Tenant | None = None
    """A reader's."""
    key_hash: str | None = None

    def current_tenant(self) -> Tenant:
        """Ask again before anything is sent, as a key may be revoked while its request runs."""
        if self.tenant is None or not self.tenant.admits(self.key_hash):
            raise Unauthorized(_NOT_VALID)
        return self.tenant


def authenticate(tenants: Tenants, key: str | None, needed: Role) -> Principal:
    """An operator's key opens no tenant's documents, and a tenant's key no operator's route."""
    hashed = key_hash(key) if key else None
    if needed != "reader":
        role = tenants.operator_role(hashed)
        if role is None or role not in ("admin", needed):
            raise Unauthorized(
                "This route needs the admin key: CAG_ADMIN_KEY, or admin.key in the state folder."
            )
        return Principal(role)
    if tenant := tenants.opened_by(hashed):
        return Principal("reader", tenant, hashed)
    raise Unauthorized(
        _NOT_VALID if key else "An API key is needed. Send it as 'Authorization: Bearer KEY'."
    )
