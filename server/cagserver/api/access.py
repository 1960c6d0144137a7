"""Who may call a route. Routes ask this before they read a body."""

from starlette.requests import Request

from cagserver.errors import Overloaded, Unauthorized
from cagserver.keys import is_among, key_hash
from cagserver.service import Service
from cagserver.tenants import Tenant


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def tenant_of(request: Request) -> Tenant:
    """Called once for a request, which counts as the tenant's until the doorman sees it leave."""
    service = service_of(request)
    tenant = service.tenants.authenticate(_bearer(request))
    request.scope["cag"].tenant = tenant.name
    service.activity.in_progress[tenant.name] += 1
    share = service.settings.max_connections // 2
    if len(service.settings.tenants) > 1 and service.activity.in_progress[tenant.name] > share:
        raise Overloaded(f"This tenant has {share} requests in progress. Try again shortly.")
    return tenant


def admin_of(request: Request, *, or_metrics_key: bool = False) -> Service:
    service = service_of(request)
    keys = [service.admin_key]
    if or_metrics_key and service.settings.metrics_key:
        keys.append(service.settings.metrics_key.get_secret_value())
    if not is_among(key_hash(_bearer(request) or ""), map(key_hash, keys)):
        raise Unauthorized(
            "This route needs the admin key: CAG_ADMIN_KEY, or admin.key in the state folder."
        )
    return service


def _bearer(request: Request) -> str | None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None
