"""A client of a running server, found through the same settings as `cag serve`."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from cagserver.errors import CagError
from cagserver.settings import load_settings, revealed
from cagserver.state import State

WANTS_KEY = "The server wants a valid API key. Put yours in CAG_API_KEY."
CONNECT_SECONDS = 5
_STATUS_SECONDS = 30


class NoServer(CagError):
    pass


class Refused(CagError):
    def __init__(self, message: str, body: dict[str, Any]) -> None:
        super().__init__(message)
        self.body = body


def local_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Client:
    def __init__(
        self, url: str | None, config: Path | None, state_dir: Path | None, **keys: str
    ) -> None:
        flags = {"url": url, "config": config, "state_dir": state_dir}
        self._settings = load_settings(flags | keys)
        self._state = State(self._settings.state_dir)
        configured = local_url(self._settings.host, self._settings.port)
        is_explicit = "port" in self._settings.model_fields_set and self._settings.port
        # The state folder knows a port that was only ever given as a flag.
        last_served = None if is_explicit else self._state.recall("address")
        address = self._settings.url or last_served or configured
        self.url = (address if "://" in address else f"http://{address}").rstrip("/")
        self.url = self.url.removesuffix("/v1").removesuffix("/mcp")

    def admin(self, route: str, body: Mapping[str, Any] | None = None, **query: Any) -> Any:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        with self._call(f"/admin/{route}?{given}", body, self._admin_key(), {}) as response:
            return json.load(response)

    def get(self, route: str) -> Any:
        with self._call(f"/v1/{route}", None, self.key(), {}) as response:
            return json.load(response)

    def chat(self, body: Mapping[str, Any], cache_control: str = "") -> Iterator[dict[str, Any]]:
        """The chunks of a streamed answer."""
        request = {**body, "stream": True, "stream_options": {"include_usage": True}}
        headers = {"Cache-Control": cache_control}
        with self._call("/v1/chat/completions", request, self.key(), headers) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise Refused(chunk["error"]["message"], chunk)
                    yield chunk
        raise NoServer(f"The server at {self.url} broke off in the middle of the answer.")

    def no_server(self, cause: Exception) -> NoServer:
        reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
        return NoServer(
            f"No server answers at {self.url} ({reason}). "
            "Start one with `cag serve`, or give its address with --url."
        )

    def key(self) -> str | None:
        return revealed(self._settings.api_key)

    def _admin_key(self) -> str | None:
        try:
            return revealed(self._settings.admin_key) or self._state.admin_key()
        except OSError:
            return None  # the server's refusal says where the key is

    @contextmanager
    def _call(
        self, path: str, body: Mapping[str, Any] | None, key: str | None, headers: dict[str, str]
    ) -> Iterator[HTTPResponse]:
        headers = headers | {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        connection = None
        try:
            address = urlsplit(self.url)
            kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
            connection = kind(address.netloc, timeout=CONNECT_SECONDS)
            connection.connect()
            # A reload takes as long as its prefill, but only a frozen server is slow with this.
            is_quick = path.startswith("/admin/status")
            connection.sock.settimeout(_STATUS_SECONDS if is_quick else None)
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, address.path + path, payload, headers)
            response = connection.getresponse()
            if response.status != 200:
                refusal = json.load(response)
                raise Refused(
                    self._with_advice(refusal["error"]["message"], response, path), refusal
                )
            yield response
        except (OSError, HTTPException) as error:
            raise self.no_server(error) from None
        except (ValueError, LookupError, TypeError):
            raise NoServer(f"What answers at {self.url} is not cagserver. Check --url.") from None
        finally:
            if connection:
                connection.close()

    def _with_advice(self, message: str, response: HTTPResponse, path: str) -> str:
        if response.status != 401:
            return message
        if path.startswith("/admin"):
            return f"{message} This command looked in {self._state.folder}; see --state-dir."
        return WANTS_KEY


@dataclass
class Reply:
    answer: str = ""
    finish_reason: str = ""
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    cag: dict[str, Any] = field(default_factory=dict)
    id: str = ""


def fetch_reply(
    client: Client,
    body: dict[str, Any],
    cache_control: str,
    on_text: Callable[[str], object] = len,
) -> Reply:
    reply, began = Reply(), time.perf_counter()
    for chunk in client.chat(body, cache_control):
        reply.id, reply.seconds = chunk["id"], time.perf_counter() - began
        reply.usage, reply.cag = chunk.get("usage", reply.usage), chunk.get("cag", reply.cag)
        for choice in chunk["choices"]:
            reply.finish_reason = choice["finish_reason"]
            if text := choice["delta"].get("content"):
                reply.first_token_seconds = reply.first_token_seconds or reply.seconds
                reply.answer += text
                on_text(text)
    return reply
