"""The operator's routes. All need the admin key, since a proxy makes every caller look local."""

import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import JSONResponse
from pydantic import Field
from pydantic_core import to_jsonable_python
from starlette.datastructures import Headers

from cagserver.api.http.access import admin_of
from cagserver.api.http.bodies import Body, read_body, takes
from cagserver.api.http.errors import error_body
from cagserver.api.openai.chat import ChatRequest
from cagserver.app.service import Service
from cagserver.app.status import Status, describe
from cagserver.cache.semantic.shadow import WouldBeHit
from cagserver.corpus.reloading import ReloadReport
from cagserver.errors import BadRequest, CagError
from cagserver.events import CacheResult
from cagserver.question import CacheControl

router = APIRouter(prefix="/admin")


async def _admin(request: Request) -> Service:
    return admin_of(request)


Admin = Annotated[Service, Depends(_admin)]
Limit = Annotated[int, Query(ge=1, le=1000)]


class ReloadRequest(Body):
    tenant: str | None = None
    fresh: bool = Field(False, description="Prefill again, reusing no KV.")


class PurgeRequest(Body):
    tenant: str | None = None
    question: str | None = Field(None, min_length=1)


class WarmRequest(Body):
    tenant: str | None = None
    request: ChatRequest


class ReloadFailed(CagError):
    status = 409
    code = "reload_failed"


@dataclass(frozen=True)
class Purged:
    answers: int


@dataclass(frozen=True)
class Warmed:
    cache: CacheResult


@dataclass(frozen=True)
class TopQuestion:
    tenant: str
    question: str
    count: int


@dataclass(frozen=True)
class ShadowSummary:
    tenant: str
    would_be_hits: int
    tokens: int
    seconds: float
    latest: list[WouldBeHit]


@router.get("/status")
async def status(service: Admin) -> Status:
    """Warmth, the KV plan, the counts, and all that is wrong."""
    return describe(service)


@router.post("/reload", response_model=ReloadReport, openapi_extra=takes(ReloadRequest))
async def reload(request: Request, service: Admin) -> ReloadReport | JSONResponse:
    """Read the settings and the folders again. A failure is a 409 that also holds the report."""
    body = await read_body(request, ReloadRequest)
    report = await service.running().reloader.reload(body.tenant, fresh=body.fresh)
    if not report.errors:
        return report
    failure = ReloadFailed(" ".join(report.errors))
    return JSONResponse(error_body(failure) | to_jsonable_python(report), failure.status)


@router.post("/purge", openapi_extra=takes(PurgeRequest))
async def purge(request: Request, service: Admin) -> Purged:
    """Erase cached answers and all traces of their questions."""
    body = await read_body(request, PurgeRequest)
    running, answers = service.running(), 0
    for tenant in service.tenants.named(body.tenant):
        was_rewarming = running.rewarmer.stop(tenant)
        answers += await running.caches.purge(tenant.name, body.question)
        await running.stack.engine.erase(tenant.kv_owner)
        if was_rewarming and body.question:
            running.rewarmer.start(tenant)
    return Purged(answers)


@router.post("/warm", openapi_extra=takes(WarmRequest))
async def warm(request: Request, service: Admin) -> Warmed:
    """Answer one request into the cache, behind live traffic."""
    body = await read_body(request, WarmRequest)
    tenant, *others = service.tenants.named(body.tenant)
    if others:
        raise BadRequest("There are several tenants. Name one.", param="tenant")
    question = body.request.question(Headers(), ())
    answering = service.running().answering
    return Warmed(await answering.answer_ahead(tenant, question, CacheControl(), time.monotonic()))


@router.get("/top")
async def top(service: Admin, tenant: str | None = None, limit: Limit = 20) -> list[TopQuestion]:
    """The most asked questions."""
    popularity = service.running().caches.popularity
    found = [
        TopQuestion(each.name, question, count)
        for each in service.tenants.named(tenant)
        for question, count in await popularity.top_questions(each.name, limit)
    ]
    return sorted(found, key=lambda each: -each.count)[:limit]


@router.get("/shadow")
async def shadow(
    service: Admin, tenant: str | None = None, limit: Limit = 20
) -> list[ShadowSummary]:
    """What the semantic cache would have served. The sums cover the latest 10,000."""
    summaries = []
    for each in service.tenants.named(tenant):
        hits = await service.running().caches.shadow.latest(each.name, 10_000)
        tokens, seconds = sum(hit.tokens for hit in hits), sum(hit.seconds for hit in hits)
        summaries.append(ShadowSummary(each.name, len(hits), tokens, seconds, hits[:limit]))
    return summaries
