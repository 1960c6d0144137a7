"""Who may call what. A path that is not declared here reaches no route, whoever asks."""

from cagserver.api.mcp.authorization import METADATA_PATHS
from cagserver.auth.principals import Role

_OPEN = frozenset(["/", "/healthz", "/readyz", "/openapi.json", "/brand"])
_SIGN_IN = frozenset(["/auth/session", "/auth/sign-in", "/auth/callback", "/auth/sign-out"])
_ANY = ()
_ROLES: tuple[tuple[tuple[str, ...], str, Role], ...] = (
    (("POST",), "/v1/chat/completions/", "public"),
    (("POST",), "/v1/responses/", "public"),
    (("POST",), "/v1/messages/count_tokens/", "reader"),
    (("POST",), "/v1/messages/", "public"),
    (("POST",), "/v1/feedback/", "public"),
    (("GET",), "/v1/privacy/", "public"),
    (_ANY, "/v1/feedback/", "editor"),
    (_ANY, "/v1/gaps/", "editor"),
    (_ANY, "/v1/changes/", "editor"),
    (_ANY, "/v1/corrections/", "editor"),
    (("PUT", "DELETE"), "/v1/documents/uploads/", "editor"),
    (_ANY, "/v1/", "reader"),
    (_ANY, "/mcp/", "public"),
    (_ANY, "/admin/", "admin"),
    (_ANY, "/metrics/", "metrics"),
)
"""Methods, a path with all that lies below it, and the least role. The first match counts."""


def is_open(path: str) -> bool:
    """These hold no data, but for what a caller's own key or cookie says of the caller."""
    return path in _OPEN or path in _SIGN_IN or path in METADATA_PATHS or is_file(path)


def is_file(path: str) -> bool:
    """The page's and the widget's, which any site may load."""
    return path == "/widget.js" or path.startswith("/static/")


def role_needed(method: str, path: str) -> Role | None:
    path += "/"
    for methods, start, role in _ROLES:
        if path.startswith(start) and (method in methods or not methods):
            return role
    return None
