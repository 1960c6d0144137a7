"""The port and the HTTP server on it."""

import asyncio
import contextlib
import errno
import math
import resource
import socket
from collections.abc import Iterator

import uvicorn

from cagserver.api.app import create_app
from cagserver.api.doorman import is_loopback
from cagserver.errors import CagError
from cagserver.service import Service


def listen(service: Service) -> socket.socket:
    host, port = service.settings.host, service.settings.port
    if service.tenants.need_no_key and not is_loopback(host):
        raise CagError(
            f"Listening on {host} needs an API key. Make one with `cag key new` and set "
            "CAG_API_KEY, or leave --host at 127.0.0.1."
        )
    _allow_open_files(4 * service.settings.max_connections)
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


def _allow_open_files(wanted: int) -> None:
    """The usual allowance of 1,024 would run out before `max_connections` could refuse anybody."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if most < 0 else min(wanted, most), most)
        )


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._service = service
        super().__init__(
            uvicorn.Config(
                create_app(service),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                # Longer than clients and proxies keep theirs, so that they never reuse a dying one.
                timeout_keep_alive=95,
                timeout_graceful_shutdown=math.ceil(service.settings.shutdown_seconds) + 2,
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if parts := self._service.parts:
            deadline = self._service.settings.shutdown_seconds
            asyncio.get_running_loop().call_later(deadline, parts.caches.flights.cut_short)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles them, as they must also stop a start that is under way."""
        yield
