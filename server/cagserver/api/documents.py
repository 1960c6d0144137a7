"""What a tenant may see of its own corpus: the model, the documents and search."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from cagserver.answer.compose import Room, source_of
from cagserver.api.http.access import service_of, tenant_of
from cagserver.api.http.bodies import Body, read_body, takes
from cagserver.corpus.edition import FileStatus
from cagserver.documents.walk import is_withheld
from cagserver.errors import NotFound
from cagserver.events import Source
from cagserver.models.files import public_name
from cagserver.settings import Mode

router = APIRouter(prefix="/v1")


@dataclass(frozen=True)
class Model:
    id: str
    created: int
    max_model_len: int
    """The tokens that a client has for its messages and the answer."""
    full_mode_len: int
    """The tokens that fit beside the whole corpus. A longer conversation gets retrieval."""
    object: Literal["model"] = "model"
    owned_by: str = "cagserver"


@dataclass(frozen=True)
class Models:
    data: list[Model]
    object: Literal["list"] = "list"


class SearchRequest(Body):
    query: str = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)


@dataclass(frozen=True)
class Passages:
    passages: list[Source]
    corpus: str


@dataclass(frozen=True)
class Documents:
    tenant: str
    model: str
    corpus: str
    mode: Mode
    reason: str
    tokens: int
    window: int
    documents: list[FileStatus]


@dataclass(frozen=True)
class DocumentText:
    path: str
    text: str
    corpus: str


@router.get("/models")
async def list_models(request: Request) -> Models:
    """The one model, and the room that a client has."""
    return Models([_model(request)])


@router.get("/models/{model:path}")
async def get_model(request: Request, model: str) -> Model:
    """Any name gives the one model."""
    return _model(request)


@router.post("/search", openapi_extra=takes(SearchRequest))
async def search(request: Request, response: Response) -> Passages:
    """The passages that retrieval would give the model, best first."""
    tenant = tenant_of(request)
    body = await read_body(request, SearchRequest)
    edition = tenant.serving()
    budget = body.max_tokens or edition.options.retrieval_tokens
    async with tenant.gate.turn():
        found = await asyncio.wrap_future(
            tenant.gate.threads.submit(edition.index.search, body.query, budget)
        )
    response.headers["X-Cag-Corpus"] = edition.corpus.version
    return Passages(list(map(source_of, found)), edition.corpus.version)


@router.get("/documents")
async def list_documents(request: Request) -> Documents:
    """What became of each file, and its tokens. Excluded and hidden files are left out."""
    tenant = tenant_of(request)
    stack, edition = service_of(request).running().stack, tenant.serving()
    return Documents(
        tenant.name,
        public_name(stack.model),
        edition.corpus.version,
        edition.placement.mode,
        edition.placement.public_reason,
        edition.manuscript.tokens,
        stack.engine.window,
        [file for file in edition.manuscript.files() if not is_withheld(file.status, file.reason)],
    )


@router.get("/documents/{path:path}")
async def get_document(request: Request, path: str) -> DocumentText:
    """One document's text, as the model reads it. A source's `start` counts characters in it."""
    corpus = tenant_of(request).serving().corpus
    for document in corpus.documents:
        if document.path == path:
            return DocumentText(path, document.text, corpus.version)
    raise NotFound("No loaded document has this path. /v1/documents lists them.")


def _model(request: Request) -> Model:
    tenant, service = tenant_of(request), service_of(request)
    stack, edition = service.running().stack, tenant.serving()
    room = Room.of(edition, stack.residency)
    most = max(room.beside_corpus, room.by_retrieval)
    return Model(public_name(stack.model), int(service.started_at), most, room.beside_corpus)
