"""Request bodies. Routes read them by hand, to bound their size and the work of parsing them."""

import asyncio
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from cagserver.api.http.middleware import RequestContext, context_of
from cagserver.auth import public
from cagserver.errors import BadRequest, Overloaded, TooLarge

SCHEMAS = "#/components/schemas/"
_SMALL = 16 << 10
_LARGEST_AT_ONCE = 32
_MOST_VALUES = 50_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Body(BaseModel):
    """As in OpenAI's API, null stands for a field that was not sent."""

    # Frozen, and so hashable, or pydantic would copy each default for each request.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict) and None in given.values():
            return {name: value for name, value in given.items() if value is not None}
        return given


B = TypeVar("B", bound=Body)
DESCRIBED: list[type[Body]] = []
"""Those that `takes` refers to. The app adds their schemas."""


def takes(model: type[Body]) -> dict[str, Any]:
    """Describes a route's body for OpenAPI."""
    DESCRIBED.append(model)
    required = any(field.is_required() for field in model.model_fields.values())
    content = {"application/json": {"schema": {"$ref": SCHEMAS + model.__name__}}}
    return {"requestBody": {"required": required, "content": content}}


async def read_body(request: Request, model: type[B]) -> B:
    most = context_of(request.scope).service.settings.max_body_bytes
    body = await read_bytes(request, most, "max_body_bytes")
    text = body.removeprefix(b"\xef\xbb\xbf") or b"{}"
    if len(text) <= _SMALL:
        return _parse(text, model)
    await check_values(text)
    return await asyncio.to_thread(_parse, text, model)


async def read_bytes(request: Request, most: int, setting: str) -> bytearray:
    context = context_of(request.scope)
    is_public = context.principal and context.principal.role == "public"
    limit = min(most, public.MOST_BODY_BYTES) if is_public else most
    body = bytearray()
    too_large = int(request.headers.get("content-length", 0)) > limit
    more = True
    while more and not too_large:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        more, too_large = message.get("more_body", False), len(body) > limit
        if len(body) > _SMALL and not is_public:
            _count_against_tenant(context, len(body), _LARGEST_AT_ONCE * limit)
    if too_large:
        otherwise = "" if is_public else f", or raise {setting}"
        raise TooLarge(f"The body is over {limit:,} bytes. Shorten it{otherwise}.")
    return body


def _count_against_tenant(context: RequestContext, size: int, most: int) -> None:
    """The limits on a body's size and on requests in progress would allow 8 GiB between them."""
    if context.tenant:
        held = context.service.activity.body_bytes
        held[context.tenant] += size - context.body_bytes
        context.body_bytes = size
        if held[context.tenant] > most:
            raise Overloaded(
                f"Requests of {most:,} bytes in all are in progress. Try again shortly."
            )


async def check_values(text: bytes | bytearray) -> None:
    """Text is cheap, but a few bytes of JSON make an object, or an error that is larger still."""
    structure = await asyncio.to_thread(_STRING.sub, b"", text) if len(text) > _SMALL else b""
    if sum(map(structure.count, b",[{")) > _MOST_VALUES:
        raise TooLarge(f"The body holds over {_MOST_VALUES:,} JSON values. Send fewer.")


def _parse(text: bytes | bytearray, model: type[B]) -> B:
    try:
        return model.model_validate_json(text)
    except ValidationError as invalid:
        raise _refusal(invalid) from None


def _refusal(invalid: ValidationError) -> BadRequest:
    # Of a union's branches, the one that got furthest is the one that the client meant.
    error = max(
        invalid.errors(include_input=False, include_url=False)[:20],
        key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")),
    )
    if not error["loc"]:
        return BadRequest(f"The body must be one JSON object. {error['msg']}.")
    place = [str(part)[:80] for part in error["loc"] if "[" not in str(part)]
    param = ".".join(part for part in place if part not in ("str", "constrained-str"))
    return BadRequest(f"{param}: {error['msg'].removeprefix('Value error, ')}.", param=param)
