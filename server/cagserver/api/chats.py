"""The routes that the web page keeps a signed-in person's chats with."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from cagserver.api.http.bodies import Body, read_body
from cagserver.api.http.middleware import principal_of, service_of
from cagserver.app import chats
from cagserver.records.chats import ChatSummary

router = APIRouter(prefix="/v1/chats", include_in_schema=False)

Id = Annotated[str, Path(pattern="^[0-9a-z]{1,64}$")]


class SavedTurn(BaseModel):
    """Its other fields, such as its sources, are the page's own affair."""

    model_config = ConfigDict(extra="allow")

    question: str
    text: str


class SavedChat(Body):
    format: Literal[1]
    revision: int = Field(ge=1, lt=1 << 31)
    """Must rise with each change, so that two tabs cannot write over each other."""
    turns: list[SavedTurn] = Field(min_length=1)


@router.get("")
async def list_chats(
    request: Request, search: Annotated[str, Query(max_length=200)] = ""
) -> dict[str, list[ChatSummary]]:
    return {"chats": await chats.find(service_of(request), principal_of(request), search)}


@router.get("/{id}")
async def read_chat(request: Request, id: Id) -> Response:
    content = await chats.read(service_of(request), principal_of(request), id)
    return Response(content, media_type="application/json")


@router.put("/{id}", status_code=204)
async def save_chat(request: Request, id: Id) -> None:
    chat = await read_body(request, SavedChat)
    texts = [text for turn in chat.turns for text in (turn.question, turn.text)]
    content = chat.model_dump_json().encode()
    await chats.save(service_of(request), principal_of(request), id, chat.revision, texts, content)


@router.delete("/{id}", status_code=204)
async def delete_chat(request: Request, id: Id) -> None:
    await chats.delete(service_of(request), principal_of(request), id)


@router.delete("", status_code=204)
async def delete_chats(request: Request) -> None:
    await chats.delete(service_of(request), principal_of(request), None)
