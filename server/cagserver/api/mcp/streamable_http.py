"""One MCP request over HTTP, on the SDK's stateless transport. Each reply is plain JSON."""

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import MutableHeaders
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from cagserver.api.http.middleware import context_of
from cagserver.api.mcp.handlers import FAILURE, SERVER

_CHECKED_BY_THE_MIDDLEWARE = TransportSecuritySettings(enable_dns_rebinding_protection=False)


class McpReply(Response):
    def __init__(self, message: bytes) -> None:
        super().__init__()
        self._message = message

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        unread: list[Message] = [{"type": "http.request", "body": self._message}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_cache(message: Message) -> None:
            if context.start and message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-cag-cache"] = context.start.cache
            await send(message)

        # A manager for each request, so that no task of the SDK outlives it.
        manager = StreamableHTTPSessionManager(
            SERVER,
            json_response=True,
            stateless=True,
            security_settings=_CHECKED_BY_THE_MIDDLEWARE,
            max_request_body_size=len(self._message) + 1,
        )
        async with manager.run():
            await manager.handle_request(scope, receive_again, send_with_cache)
        if failure := scope.get(FAILURE):
            context.status = failure.status
