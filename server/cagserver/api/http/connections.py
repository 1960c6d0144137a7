"""uvicorn's HTTP connection, with limits on the sockets, time and memory that a client can hold.

Left to itself it waits for ever for a request, takes headers of any size, and queues any number
of pipelined requests.
"""

import asyncio
import time
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from cagserver.api.http.errors import error_response
from cagserver.errors import BadRequest, CagError, TooLarge

IDLE_SECONDS = 95
"""Longer than clients and proxies keep their connections, so that they never reuse a dying one."""
TRANSFER_SECONDS = 60
"""For a request to arrive, and for a client that has fallen behind its reply to catch up."""
_MOST_HEAD_BYTES = 64 << 10
_MOST_HEADERS = 200
_MOST_PIPELINED = 32


class ClientDeadlines:
    """The connections on which the next move is the client's, the longest waiting first."""

    def __init__(self, most_connections: int) -> None:
        self.most_connections = most_connections
        self._deadlines: dict[Connection, float] = {}

    def enter(self, connection: "Connection", seconds: float) -> None:
        self._deadlines.pop(connection, None)
        self._deadlines[connection] = time.monotonic() + seconds

    def leave(self, connection: "Connection") -> None:
        self._deadlines.pop(connection, None)

    def make_room(self) -> None:
        """Refusing the newcomer instead would let idle sockets lock everybody out."""
        if longest_waiting := next(iter(self._deadlines), None):
            longest_waiting.drop()

    def drop_overdue(self) -> None:
        now = time.monotonic()
        for connection in [each for each, deadline in self._deadlines.items() if deadline < now]:
            connection.time_out()


class _GatheringTransport:
    """Sends what one turn of the loop wrote as one packet. uvicorn writes a reply's head and each
    piece of its body apart, and every send costs as much as looking up a cached answer."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._pieces: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._loop.call_soon(self._send)
        self._pieces.append(data)

    def close(self) -> None:
        self._send()
        self._transport.close()

    def _send(self) -> None:
        pieces, self._pieces = self._pieces, []
        if pieces and not self.is_closing():
            self._transport.write(b"".join(pieces))


class Connection(HttpToolsProtocol):
    def __init__(self, *, deadlines: ClientDeadlines, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._deadlines = deadlines
        self._receiving = False
        """A request has begun to arrive, and not ended."""
        self._head_bytes = 0
        """Received since the parser last finished a head or passed on a piece of a body."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _GatheringTransport(transport, self.loop)))
        if len(self.connections) > self._deadlines.most_connections:
            self._deadlines.make_room()
        self._deadlines.enter(self, IDLE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._deadlines.leave(self)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._refuse(_head_too_large())
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__  # the parser wraps what its callbacks raise
            self._refuse(cause if isinstance(cause, CagError) else _not_http())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._receiving = True
        self._deadlines.enter(self, TRANSFER_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _MOST_HEADERS:
            raise _head_too_large()
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        received, self._head_bytes = self._head_bytes, 0
        if received > _MOST_HEAD_BYTES and len(self._head()) > _MOST_HEAD_BYTES:
            raise _head_too_large()
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise BadRequest(f"Over {_MOST_PIPELINED} requests are pipelined. Send fewer.")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
        elif self.parser.get_method() == b"CONNECT":
            raise _not_http()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self._receiving = False
            self._await_next_move()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_next_move()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_next_move()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._await_next_move()

    def time_out(self) -> None:
        if self._receiving:
            message = f"The request did not arrive within {TRANSFER_SECONDS} s."
            self._refuse(BadRequest(message, status=408))
        else:
            self.drop()

    def drop(self) -> None:
        self._deadlines.leave(self)
        self.transport.abort()

    def _await_next_move(self) -> None:
        if self._receiving or self not in self.connections:
            return  # an early refusal gives the rest of a body no more time
        if self.flow.write_paused:
            self._deadlines.enter(self, TRANSFER_SECONDS)
        elif self.cycle.response_complete:
            self._deadlines.enter(self, IDLE_SECONDS)
        else:
            self._deadlines.leave(self)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser then skips the body."""
        self.headers = [header for header in self.headers if header[0] != b"upgrade"]
        head = self._head()
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _head(self) -> bytes:
        version = self.parser.get_http_version().encode()
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        return b"\r\n".join([first, *map(b": ".join, self.headers), b"", b""])

    def _refuse(self, error: CagError) -> None:
        if self._may_reply():
            response = error_response(error, self.scope or {})
            lines = [*map(b": ".join, response.raw_headers), b"connection: close", b""]
            self.transport.write(STATUS_LINE[error.status] + b"\r\n".join([*lines, response.body]))
        self._receiving = False
        self._deadlines.enter(self, 0)  # closing waits for the client to read
        self.transport.close()

    def _may_reply(self) -> bool:
        """Not where a refusal could pass for another request's reply, or for part of one."""
        if self.cycle is None:
            return True
        if self.cycle.scope is self.scope:
            return not (self.cycle.response_started or self.pipeline)
        return bool(self.cycle.response_complete)


def _head_too_large() -> CagError:
    return TooLarge(
        f"The URL and headers are over {_MOST_HEAD_BYTES:,} bytes or {_MOST_HEADERS} lines. "
        "Send fewer, or clear this site's cookies.",
        status=431,
    )


def _not_http() -> CagError:
    return BadRequest("This is not a valid HTTP/1.1 request. The server does not speak TLS.")
