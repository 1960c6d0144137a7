"""Who may call a route. Routes ask this before they read a body."""

from starlette.requests import Request

from cagserver.api.http.middleware import visit_of
from cagserver.app.service import Service
from cagserver.auth.tenants import Tenant
from cagserver.errors import Overloaded, Unauthorized
from cagserver.keys import key_hash


def service_of(request: Request) -> Service:
    return visit_of(request.scope).service


def tenant_of(request: Request) -> Tenant:
    """Called once for a request, which counts as the tenant's until the doorman sees it leave."""
    visit = visit_of(request.scope)
    tenants, in_progress = visit.service.tenants, visit.service.activity.in_progress
    tenant = tenants.authenticate(_bearer(request))
    visit.tenant = tenant.name
    in_progress[tenant.name] += 1
    share = max(1, tenants.settings.max_connections // 2)
    if in_progress[tenant.name] > share and len(tenants.settings.tenants) > 1:
        raise Overloaded(f"This tenant has {share} requests in progress. Try again shortly.")
    return tenant


def admin_of(request: Request, *, or_metrics_key: bool = False) -> Service:
    service = service_of(request)
    keys = [service.admin_key]
    if or_metrics_key and service.settings.metrics_key:
        keys.append(service.settings.metrics_key.get_secret_value())
    if key_hash(_bearer(request) or "") not in map(key_hash, keys):
        raise Unauthorized(
            "This route needs the admin key: CAG_ADMIN_KEY, or admin.key in the state folder."
        )
    return service


def _bearer(request: Request) -> str | None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None
