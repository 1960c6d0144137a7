"""Commands that fetch one of the server's lists and show it."""

from collections.abc import Callable
from typing import Any

from cagserver.api.client import Client
from cagserver.cli.options import AsJson, Config, Limit, StateDir, TenantName, Url
from cagserver.cli.output import show_json


def report(show: Callable[[Any], None]) -> Callable[..., None]:
    """The command and its admin route are named as `show` is, whose docstring is the help."""

    def command(
        tenant: TenantName = None,
        limit: Limit = 20,
        as_json: AsJson = False,
        url: Url = None,
        config: Config = None,
        state_dir: StateDir = None,
    ) -> None:
        found = Client(url, config, state_dir).admin(show.__name__, tenant=tenant, limit=limit)
        (show_json if as_json else show)(found)

    command.__name__, command.__doc__ = show.__name__, show.__doc__
    return command
