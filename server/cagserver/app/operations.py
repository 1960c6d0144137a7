"""What the operator may do, by whichever route. A tenant of None stands for all of them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cagserver.app.service import Service
from cagserver.cache.semantic.shadow import MOST_SUMMED, WouldBeHit
from cagserver.corpus.reports import ReloadReport
from cagserver.errors import BadRequest, Unavailable
from cagserver.prompt.events import CacheResult
from cagserver.prompt.question import CacheControl, Question
from cagserver.settings import SemanticChoice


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
    """Of the present corpus. The sums also cover earlier ones."""
    mode: SemanticChoice
    period_seconds: float
    """The sums reach back this far at most, as a hit expires with its answers."""
    is_capped: bool
    """There may be more than were summed."""


async def reload(
    service: Service,
    tenant: str | None,
    *,
    fresh: bool = False,
    force: bool = False,
    adopt_records: bool = False,
) -> ReloadReport:
    if adopt_records and tenant is None:
        raise BadRequest("Name the tenant that is to adopt the records.", param="tenant")
    running, began = service.running(), time.monotonic()
    service.apply_settings()
    trouble, loaders = service.tenants.trouble, running.loaders
    await running.owners.follow_settings()
    running.expiry.follow_settings(is_saved=not trouble)
    if adopt_records:
        await running.owners.adopt(*service.tenants.named(tenant))
    reports = await loaders.reload(service.tenants.named(tenant), began, fresh=fresh, force=force)
    if tenant is None:
        await loaders.departures()
    return ReloadReport(reports, time.monotonic() - began, trouble)


async def purge(service: Service, tenant: str | None, question: str | None) -> int:
    """Returns how many answers were erased. A failure for one tenant spares no other's."""
    running, answers, failure = service.running(), 0, None
    for each in [] if running.owners.is_gone(tenant) else service.tenants.named(tenant):
        was_rewarming = running.rewarmer.stop(each)
        try:
            answers += await running.eraser.purge(each.name, each.kv_owner, question)
        except Unavailable as error:
            failure = error
        if was_rewarming and question:
            running.rewarmer.start(each)
    await running.owners.purge_removed(tenant, question)
    if failure:
        raise failure
    return answers


async def warm(service: Service, tenant: str | None, question: Question) -> CacheResult:
    chosen, *others = service.tenants.named(tenant)
    if others:
        raise BadRequest("There are several tenants. Name one.", param="tenant")
    answering = service.running().answering
    return await answering.answer_ahead(chosen, question, CacheControl(), time.monotonic())


async def top(service: Service, tenant: str | None, limit: int) -> list[TopQuestion]:
    popularity = service.running().caches.popularity
    with _needing_the_store(service):
        found = [
            TopQuestion(each.name, question, count)
            for each in service.tenants.named(tenant)
            for question, count in await popularity.top_questions(each.name, limit)
        ]
    return sorted(found, key=lambda each: -each.count)[:limit]


async def shadow(service: Service, tenant: str | None, limit: int) -> list[ShadowSummary]:
    report, summaries = service.running().caches.shadow, []
    for each in service.tenants.named(tenant):
        with _needing_the_store(service):
            hits, latest = await report.savings(each.name), await report.latest(each.name, limit)
        sums = len(hits), sum(hit.tokens for hit in hits), sum(hit.seconds for hit in hits)
        scope = each.settings.semantic, each.settings.cache_ttl, len(hits) >= MOST_SUMMED
        summaries.append(ShadowSummary(each.name, *sums, latest, *scope))
    return summaries


@contextmanager
def _needing_the_store(service: Service) -> Iterator[None]:
    """A failing store reads as empty, which suits a request and would make a report untrue."""
    store = service.running().caches.store
    fault, errors = store.fault, store.errors
    yield
    if fault or store.errors != errors:
        cause = store.fault or fault or ""
        raise Unavailable(f"This cannot be told while the answer cache is failing. {cause}".strip())
