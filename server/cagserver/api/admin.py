"""The operator's routes. All need the admin key, since a proxy makes every caller look local."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import JSONResponse
from pydantic import Field
from pydantic_core import to_jsonable_python
from starlette.datastructures import Headers

from cagserver.api.http.bodies import Body, read_body, takes
from cagserver.api.http.errors import error_body
from cagserver.api.http.middleware import service_of
from cagserver.api.openai.chat import ChatRequest
from cagserver.app import library, operations
from cagserver.app.library import Library
from cagserver.app.operations import ShadowSummary, TopQuestion
from cagserver.app.service import Service
from cagserver.app.status import Status, describe
from cagserver.corpus.reports import Change, ReloadReport
from cagserver.errors import CagError
from cagserver.prompt.events import CacheResult

router = APIRouter(prefix="/admin")


async def _service(request: Request) -> Service:
    return service_of(request)


Admin = Annotated[Service, Depends(_service)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Known = Annotated[str | None, Query(description="A `revision`, whose files are not sent again.")]


class ReloadRequest(Body):
    tenant: str | None = None
    fresh: bool = Field(False, description="Prefill again, reusing no KV.")
    force: bool = Field(False, description="Take what each URL shows, even if like an outage.")
    adopt_records: bool = Field(False, description="All records under its name are the tenant's.")


class PurgeRequest(Body):
    tenant: str | None = None
    question: str | None = Field(None, min_length=1)


class WarmRequest(Body):
    tenant: str | None = None
    request: ChatRequest


@dataclass(frozen=True)
class Purged:
    answers: int


@dataclass(frozen=True)
class Warmed:
    cache: CacheResult


@router.get("/status")
async def status(service: Admin) -> Status:
    """Warmth, the KV plan, the counts, and all that is wrong."""
    return describe(service)


@router.get("/library")
async def list_files(service: Admin, tenant: str, known: Known = None) -> Library:
    """What became of one tenant's files. Their text is only for the tenant's own keys."""
    return library.of_tenant(service, service.tenants.named(tenant)[0], known)


@router.get("/changes")
async def changes(service: Admin, tenant: str | None = None, limit: Limit = 20) -> list[Change]:
    """The loads since the start that changed a file, or began or ended an error."""
    return library.changes(service, service.tenants.named(tenant), limit)


@router.post("/reload", response_model=ReloadReport, openapi_extra=takes(ReloadRequest))
async def reload(request: Request, service: Admin) -> ReloadReport | JSONResponse:
    """Read the settings and the folders again. A failure is a 409 that also holds the report."""
    body = await read_body(request, ReloadRequest)
    report = await operations.reload(
        service, body.tenant, fresh=body.fresh, force=body.force, adopt_records=body.adopt_records
    )
    if not report.errors:
        return report
    failure = CagError(" ".join(report.errors), status=409, code="reload_failed")
    return JSONResponse(error_body(failure) | to_jsonable_python(report), failure.status)


@router.post("/purge", openapi_extra=takes(PurgeRequest))
async def purge(request: Request, service: Admin) -> Purged:
    """Erase cached answers and all traces of their questions."""
    body = await read_body(request, PurgeRequest)
    return Purged(await operations.purge(service, body.tenant, body.question))


@router.post("/warm", openapi_extra=takes(WarmRequest))
async def warm(request: Request, service: Admin) -> Warmed:
    """Answer one request into the cache, behind live traffic."""
    body = await read_body(request, WarmRequest)
    return Warmed(await operations.warm(service, body.tenant, body.request.question(Headers(), ())))


@router.get("/top")
async def top(service: Admin, tenant: str | None = None, limit: Limit = 20) -> list[TopQuestion]:
    """The most asked questions. 503 while the answer cache is failing."""
    return await operations.top(service, tenant, limit)


@router.get("/shadow")
async def shadow(
    service: Admin, tenant: str | None = None, limit: Limit = 20
) -> list[ShadowSummary]:
    """What the semantic cache would have served. The sums cover the latest 10,000."""
    return await operations.shadow(service, tenant, limit)
