"""vLLM's HTTP API, as far as we use it."""

import asyncio
import contextlib
import io
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
from pydantic_core import from_json, to_json
from yarl import URL

from cagserver.engines.protocol import Finish, Logprobs, Prefix, Sampling
from cagserver.engines.vllm.launch import MOST_STOP_STRINGS
from cagserver.errors import BadRequest, CagError, ContextTooLong, Overloaded, Unavailable

_SILENCE_SECONDS = 900
"""Longer than any prefill. A vLLM that says nothing for this long is stuck."""
_PATIENT = aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS)
_BRISK = aiohttp.ClientTimeout(total=30)


class VllmClient:
    def __init__(self, address: URL | Path, api_key: str | None = None) -> None:
        # vLLM closes a connection that has been idle for 5 s. Reusing one just then would fail.
        pool: dict[str, Any] = {"limit": 0, "keepalive_timeout": 2}
        if isinstance(address, Path):
            self.name, self._base = "vLLM", "http://localhost"
            connector: aiohttp.BaseConnector = aiohttp.UnixConnector(str(address), **pool)
        else:
            self._base = str(address).rstrip("/").removesuffix("/v1")
            self.name = f"vLLM at {URL(self._base).with_user(None)}"
            connector = aiohttp.TCPConnector(**pool)
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._session = aiohttp.ClientSession(connector=connector, headers=headers)
        self._serialised: WeakKeyDictionary[Prefix, bytes] = WeakKeyDictionary()
        self._unanswered: set[asyncio.Timeout] = set()
        self._streams: set[aiohttp.ClientResponse] = set()
        self.fixed_fields: dict[str, object] = {}
        """Sent with every completion."""
        self.stuck = False
        self.reports_cached_tokens = False

    async def get(self, path: str) -> str:
        async with self._request("GET", path, timeout=_BRISK) as response:
            return await response.text()

    async def post(self, path: str, body: dict[str, object], rank: int | None = None) -> Any:
        options = {"data": to_json(body), "headers": _to_rank(rank), "timeout": _PATIENT}
        async with self._request("POST", path, "", **options) as response:
            return await response.json()

    async def complete(
        self,
        prefix: Prefix,
        suffix: Sequence[int],
        sampling: Sampling,
        rank: int,
        extra: dict[str, object],
    ) -> AsyncGenerator[Logprobs | str | Finish, None]:
        """Closing the generator closes the connection, upon which vLLM stops the work."""
        fields = {**_sampling_fields(sampling), **self.fixed_fields, **extra}
        salt = str(extra["cache_salt"])
        body = io.BytesIO(self._body(prefix, suffix, fields))
        reason = usage = stop_string = None
        options = {"data": body, "headers": _to_rank(rank), "timeout": _PATIENT}
        async with self._request("POST", "/v1/completions", salt, **options) as response:
            async for events in _event_batches(response):
                text, failure = "", None
                for event in events:
                    failure = failure or event.get("error")
                    usage = event.get("usage") or usage
                    for choice in event.get("choices", ()):
                        for top in (choice.get("logprobs") or {}).get("top_logprobs", ()):
                            yield {int(k.removeprefix("token_id:")): v for k, v in top.items()}
                        text += choice.get("text", "")
                        reason = choice.get("finish_reason") or reason
                        if isinstance(choice.get("stop_reason"), str):
                            stop_string = choice["stop_reason"]
                if text:
                    yield text
                if failure:
                    raise self._error(failure.get("code"), failure, salt)
        yield self._finish(reason, stop_string, usage, len(prefix.token_ids) + len(suffix))

    def hang_up(self) -> None:
        """Fail the requests that wait on a vLLM which is lost."""
        while self._unanswered:
            self._unanswered.pop().reschedule(0)
        for response in self._streams:
            response.content.set_exception(aiohttp.ClientConnectionError())

    async def close(self) -> None:
        self.hang_up()
        await self._session.close()

    def _body(self, prefix: Prefix, suffix: Sequence[int], fields: dict[str, object]) -> bytes:
        if (leading := self._serialised.get(prefix)) is None:
            leading = self._serialised[prefix] = to_json(prefix.token_ids)[1:-1]
        comma = b"," if leading and suffix else b""
        rest = (to_json(suffix)[1:], b",", to_json(fields)[1:])
        return b"".join((b'{"prompt":[', leading, comma, *rest))

    def _finish(self, reason: Any, stop_string: str | None, usage: Any, sent_tokens: int) -> Finish:
        if reason not in ("stop", "length") or usage is None:
            raise Unavailable("vLLM broke off the answer. Try again.")
        if usage["prompt_tokens"] != sent_tokens:
            raise CagError(
                f"vLLM read {usage['prompt_tokens']} of the {sent_tokens} tokens sent. "
                "Remove whatever rewrites prompts on the way to it."
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        self.reports_cached_tokens |= cached is not None
        return Finish(reason, sent_tokens, cached or 0, usage["completion_tokens"], stop_string)

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, secret: str = "", **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise Unavailable("The server is shutting down.")
        try:
            async with await self._send(method, path, options) as response:
                if response.status != 200:
                    details = _details(await response.read()) or {"message": f"{path} failed"}
                    raise self._error(response.status, details, secret)
                self._streams.add(response)
                try:
                    yield response
                finally:
                    self._streams.discard(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            self.stuck |= isinstance(error, aiohttp.SocketTimeoutError)
            name = self._name_in_errors(secret)
            raise Unavailable(f"{name} does not answer ({type(error).__name__}).") from error

    async def _send(
        self, method: str, path: str, options: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        async with asyncio.timeout(None) as patience:
            self._unanswered.add(patience)
            try:
                url = self._base + path
                return await self._session.request(method, url, allow_redirects=False, **options)
            finally:
                self._unanswered.discard(patience)

    def _error(self, status: int | None, details: dict[str, Any], secret: str) -> CagError:
        # A validation error quotes the request after its first line, and clients see our errors.
        message = str(details.get("message")).partition("\n")[0]
        message = (message.replace(secret, "...") if secret else message)[:300]
        name = self._name_in_errors(secret)
        if status in (401, 403):
            return CagError(f"{name} refused our API key. Set the key that it was given.")
        if status in (400, 422) and re.match(r"(body\.)?stop\b", str(details.get("param"))):
            return BadRequest(
                "vLLM refused this many stop strings. Send four at most, or have it started "
                f"with VLLM_MAX_STOP_STRINGS={MOST_STOP_STRINGS}."
            )
        if status in (400, 422):
            too_long = details.get("param") == "input_tokens" or "maximum context" in message
            return (ContextTooLong if too_long else BadRequest)(f"vLLM refused: {message}")
        kind = Overloaded if status == 429 else Unavailable
        return kind(f"{name} returned {status}: {message}")

    def _name_in_errors(self, secret: str) -> str:
        """A request with a tenant's secret fails to its client, who must not learn the address."""
        return "vLLM" if secret else self.name


def parse_url(url: str) -> URL:
    with contextlib.suppress(ValueError):
        address = URL(url)
        if address.scheme in ("http", "https") and address.host:
            return address
    raise CagError("--vllm-url is not an HTTP address. Give one like http://gpu-box:8000.")


def _to_rank(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"X-data-parallel-rank": str(rank)}


def _sampling_fields(sampling: Sampling) -> dict[str, object]:
    fields: dict[str, object] = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": sampling.seed,
        "stop": sampling.stop,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "skip_special_tokens": not sampling.spells_special_tokens,
        # Left out, these would be the server's or the model's choice.
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
    }
    if sampling.logit_bias:
        fields["logit_bias"] = dict(sampling.logit_bias)
    if sampling.json_schema is not None:
        fields["structured_outputs"] = {"json": sampling.json_schema}
    return fields


async def _event_batches(response: aiohttp.ClientResponse) -> AsyncIterator[list[Any]]:
    """The events that arrived together, so that a busy server relays them as one piece."""
    unfinished = b""
    async for data in response.content.iter_any():
        *lines, unfinished = (unfinished + data).split(b"\n")
        try:
            events = [from_json(line[5:]) for line in lines if line.startswith(b"data: {")]
        except ValueError as error:
            raise aiohttp.ClientPayloadError from error
        yield events


def _details(body: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return dict(json.loads(body)["error"])
    return None
