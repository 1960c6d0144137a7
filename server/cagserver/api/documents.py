"""What a tenant may see of its own corpus: the model, the documents and search. And uploads."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from cagserver.api.admin import Known, Limit
from cagserver.api.http.bodies import Body, read_body, read_bytes, takes
from cagserver.api.http.middleware import principal_of, service_of
from cagserver.app import library, queries, uploads
from cagserver.app.library import Library
from cagserver.app.queries import Documents, DocumentText, Passages
from cagserver.app.uploads import Deleted, Uploaded
from cagserver.corpus.reports import Change
from cagserver.errors import BadRequest
from cagserver.models.files import public_name

router = APIRouter(prefix="/v1")

_FILE = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}


@dataclass(frozen=True)
class Model:
    id: str
    created: int
    max_model_len: int
    """The tokens that a client has for its messages and the answer."""
    full_mode_len: int
    """The tokens that fit beside the whole corpus. A longer conversation gets retrieval."""
    # The same again, as Anthropic's clients read it.
    display_name: str
    created_at: datetime
    max_input_tokens: int
    type: Literal["model"] = "model"
    lifecycle: Literal["active"] = "active"
    object: Literal["model"] = "model"
    owned_by: str = "cagserver"


@dataclass(frozen=True)
class Models:
    data: list[Model]
    first_id: str
    last_id: str
    has_more: bool = False
    object: Literal["list"] = "list"


class SearchRequest(Body):
    query: str = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    path: str | None = Field(None, max_length=1000)


@router.get("/models")
async def list_models(request: Request) -> Models:
    """The one model, and the room that a client has."""
    model = _model(request)
    return Models([model], model.id, model.id)


@router.get("/models/{model:path}")
async def get_model(request: Request, model: str) -> Model:
    """Any name gives the one model."""
    return _model(request)


@router.post("/search", openapi_extra=takes(SearchRequest))
async def search(request: Request, response: Response) -> Passages:
    """The passages that retrieval would give the model, best first."""
    body = await read_body(request, SearchRequest)
    found = await queries.search(
        service_of(request), principal_of(request), body.query, body.max_tokens, body.path
    )
    response.headers["X-Cag-Corpus"] = found.corpus
    return found


@router.get("/documents")
async def list_documents(request: Request) -> Documents:
    """What became of each file, and its tokens. Excluded and hidden files are left out."""
    return queries.list_documents(service_of(request), principal_of(request))


@router.get("/library")
async def follow_documents(request: Request, known: Known = None) -> Library:
    """The files and the state of their loading, also while none is served. Made to be polled."""
    return library.own(service_of(request), principal_of(request), known)


@router.get("/changes")
async def list_changes(request: Request, limit: Limit = 20) -> list[Change]:
    """For editors: what was added, changed and removed since the start, the latest first."""
    return library.own_changes(service_of(request), principal_of(request), limit)


@router.get("/documents/{path:path}")
async def get_document(request: Request, path: str) -> DocumentText:
    """One document's text, as the model reads it. A source's `start` counts characters in it."""
    return queries.read_document(service_of(request), principal_of(request), path)


@router.put("/documents/uploads/{name:path}", openapi_extra=_FILE)
async def upload_document(request: Request, name: str) -> Uploaded:
    """The body is the file. Returns once it is live. One that cannot be read replaces nothing."""
    service, principal = service_of(request), principal_of(request)
    name, settings = uploads.checked_name(principal, name), service.settings
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise BadRequest("Send the file itself as the body, as `curl -T FILE` does, not a form.")
    limit, setting = min(
        (settings.max_upload_bytes, "max_upload_bytes"), (settings.max_file_bytes, "max_file_bytes")
    )
    content = await read_bytes(request, limit, setting)
    return await uploads.upload(service, principal, name, bytes(content))


@router.delete("/documents/uploads/{name:path}")
async def delete_upload(request: Request, name: str) -> Deleted:
    """Returns once no answer can come from it."""
    return await uploads.delete(service_of(request), principal_of(request), name)


def _model(request: Request) -> Model:
    service = service_of(request)
    room, name = queries.room(service, principal_of(request)), service.running().runtime.model
    most = max(room.beside_corpus, room.by_retrieval)
    name, started = public_name(name), int(service.started_at)
    created = datetime.fromtimestamp(started, UTC)
    return Model(name, started, most, room.beside_corpus, name, created, most)
