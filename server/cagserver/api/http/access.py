"""Who may call what. A path that is not declared here reaches no route, whoever asks."""

from cagserver.auth.principals import Role

_OPEN = frozenset(["/", "/healthz", "/readyz", "/openapi.json"])
_OPEN_FOLDER = "/static/"
_ROLES: dict[str, Role] = {"v1": "reader", "admin": "admin", "metrics": "metrics"}
"""By a path's first part."""


def is_open(path: str) -> bool:
    """These hold no data."""
    return path in _OPEN or path.startswith(_OPEN_FOLDER)


def role_needed(path: str) -> Role | None:
    return _ROLES.get(path[1:].partition("/")[0])
