"""The port and the HTTP server on it."""

import asyncio
import contextlib
import errno
import math
import resource
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn

from cagserver.api.app import create_app
from cagserver.api.http.connections import IDLE_SECONDS, ClientDeadlines, Connection
from cagserver.api.http.middleware import is_loopback
from cagserver.app.service import Service
from cagserver.errors import CagError


def listen(service: Service) -> socket.socket:
    host, port = service.settings.host, service.settings.port
    if service.tenants.need_no_key and not is_loopback(host):
        raise CagError(
            f"Listening on {host} needs an API key. Make one with `cag key new` and set "
            "CAG_API_KEY, or leave --host at 127.0.0.1."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CagError(
                f"Port {port} is already in use. Stop what holds it, or choose another with --port."
            ) from None
        raise CagError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port."
        ) from None


def _room_for_connections(wanted: int) -> int:
    """Raises the allowance of open files, usually 1,024. A quarter stays for other files."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY or allowed >= 2 * wanted:
        return wanted
    allowed = 2 * wanted if most == resource.RLIM_INFINITY else min(2 * wanted, most)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, most))
    return min(wanted, allowed * 3 // 4)


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._deadlines = ClientDeadlines(
            _room_for_connections(2 * service.settings.max_connections)
        )
        protocol: Any = partial(Connection, deadlines=self._deadlines)
        super().__init__(
            uvicorn.Config(
                create_app(service),
                http=protocol,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=math.ceil(service.settings.shutdown_seconds) + 2,
            )
        )

    async def on_tick(self, counter: int) -> bool:
        self._deadlines.drop_overdue()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if parts := self._service.parts:
            deadline = self._service.settings.shutdown_seconds
            asyncio.get_running_loop().call_later(deadline, parts.caches.flights.cut_short)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles them, as they must also stop a start that is under way."""
        yield
