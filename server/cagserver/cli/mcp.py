"""`cag mcp`."""

import sys

from cagserver.api.client import Client
from cagserver.cli.options import Config, StateDir, Url


def mcp(url: Url = None, config: Config = None, state_dir: StateDir = None) -> None:
    """Connect an agent to a running server, by MCP over standard input and output.

    The agent's host runs this command. The key, if the server needs one, is CAG_API_KEY.
    """
    client = Client(url, config, state_dir)
    if sys.stdin.isatty():
        print(
            f"Waiting for MCP messages for {client.url}. This command is for an agent's host to "
            "run; to ask by hand, use `cag ask`. Ctrl-D leaves.",
            file=sys.stderr,
        )
    import asyncio

    from cagserver.api.mcp.stdio import serve_stdio

    asyncio.run(serve_stdio(client))
