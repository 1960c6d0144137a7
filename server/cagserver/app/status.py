"""The server's state as one document, for `/admin/status`, the metrics and the page."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from cagserver import __version__
from cagserver.activity import Served
from cagserver.app.problems import Problem, find_problems
from cagserver.app.service import Service
from cagserver.auth.tenants import Tenant
from cagserver.connectors.syncer import SyncStatus
from cagserver.prompt.events import CacheResult, Verdict
from cagserver.settings import GroundingChoice, Mode, SemanticChoice
from cagserver.tasks.progress import Step


@dataclass
class TenantStatus:
    name: str
    semantic: SemanticChoice
    grounding: GroundingChoice
    running: int
    waiting: int
    requests: dict[str, int]
    """Answers since the start, by how they were served."""
    verdicts: dict[str, int]
    counts: dict[str, float]
    record_days: float
    """How long its questions are kept. 0 if they are not."""
    corpus: str | None = None
    mode: Mode | None = None
    reason: str | None = None
    tokens: int = 0
    files: dict[str, int] = field(default_factory=dict)
    retrieval: str | None = None
    warm: bool | None = None
    """None when the corpus is not meant to be resident."""
    warm_share: float | None = None
    cold_starts: dict[str, int] = field(default_factory=dict)
    syncs: list[SyncStatus] = field(default_factory=list)
    changed_at: float | None = None
    """When a load last changed its files, or began or ended an error."""
    is_down: bool = False
    """For a reason of its own, which `ready` may not show."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Refusals:
    """Requests since the start that ended with one HTTP status. 499 is a hang-up."""

    tenant: str | None
    """None for callers who were not let in."""
    status: int
    count: int
    last_at: float


@dataclass(frozen=True)
class EngineStatus:
    name: str
    model: str
    window: int
    kv_capacity: int
    kv_resident: int
    fault: str | None
    attention_detail: str
    """Why attention is stock, or which layers are. Empty if there is nothing to add."""
    attention_is_fallback: bool
    kv_dtype: str | None
    """`model`, `fp8`, or the operator's own word for vLLM. None for an attached vLLM."""
    kv_dtype_reason: str
    weight_dtype: Literal["model", "int8"] | None
    """Whether the checkpoint's own weights run, or were rounded. None for an attached vLLM."""


@dataclass(frozen=True)
class GroundingStatus:
    """What the model's trial showed."""

    declines: bool
    """Whether it can tell, before it answers, that the documents lack something."""
    checked_by: Literal["model", "entailment"]


@dataclass(frozen=True)
class StoreStatus:
    name: str
    fault: str | None
    errors: int


@dataclass(frozen=True)
class Status:
    version: str
    ready: bool
    uptime_seconds: float
    step: Step | None
    """The slow work in progress, at a start or a reload."""
    attention: Literal["shared", "stock"] | None
    """What really runs. None while starting."""
    engine: EngineStatus | None
    grounding: GroundingStatus | None
    """None until a tenant needs it."""
    store: StoreStatus | None
    tenants: list[TenantStatus]
    problems: list[Problem]
    """All that is wrong, the worst first, the tenants' included."""
    warnings: list[str]
    """The same, as lines of text."""
    recent: list[Served]
    refusals: list[Refusals]
    """The latest first."""


def why_not_ready(service: Service) -> str | None:
    """Names no tenant, as anybody may ask."""
    if service.parts is None:
        return "starting"
    engine = service.parts.runtime.engine
    editions = [loader.edition for loader in service.parts.loaders if loader.edition]
    if engine.fault:
        return "the engine is down"
    if not editions:
        return "there are no documents"
    if any(map(service.parts.watchdog.persists, service.parts.loaders)):
        return "the model fails a test question"
    if any(e.prefix.token_ids and engine.health(e.prefix).cold_reason for e in editions):
        return "a corpus is cold"
    return None


def describe(service: Service) -> Status:
    tenants = {tenant.name: _tenant(service, tenant) for tenant in service.tenants}
    found = find_problems(service)
    for problem in found:
        if problem.tenant:
            tenants[problem.tenant].warnings.append(problem.text)
            tenants[problem.tenant].is_down |= problem.severity == "error"
    attention = engine = grounding = store = None
    if parts := service.parts:
        runs, kept = parts.runtime.engine, parts.caches.store
        resident = sum(tenant.tokens for tenant in tenants.values() if tenant.mode == "full")
        attention, kv_dtype = runs.attention, service.kv_dtype
        engine = EngineStatus(
            runs.name,
            parts.runtime.model,
            runs.window,
            runs.capacity,
            resident,
            runs.fault,
            attention.detail,
            attention.is_fallback,
            kv_dtype.name,
            kv_dtype.reason,
            "int8" if service.int8_weights else None if service.settings.vllm_url else "model",
        )
        if (judge := parts.grounding.judge).thresholds:
            grounding = GroundingStatus(
                judge.can_decline, "model" if judge.can_check else "entailment"
            )
        store = StoreStatus(kept.name, kept.fault, kept.errors)
    return Status(
        __version__,
        why_not_ready(service) is None,
        time.monotonic() - service.started_monotonic,
        service.progress.current,
        attention.kind if attention else None,
        engine,
        grounding,
        store,
        list(tenants.values()),
        found,
        list(map(str, found)),
        list(service.activity.recent),
        _refusals(service),
    )


def _tenant(service: Service, tenant: Tenant) -> TenantStatus:
    name, activity, public = tenant.name, service.activity, tenant.gate_for(is_public=True)
    status = TenantStatus(
        name,
        tenant.settings.semantic,
        tenant.settings.grounding,
        tenant.gate.running + public.running,
        tenant.gate.waiting + public.waiting,
        {
            result: sum(activity.requests[name, result, mode] for mode in get_args(Mode))
            for result in get_args(CacheResult)
        },
        {each: activity.verdicts[name, each] for each in get_args(Verdict)},
        dict(activity.counts[name]),
        tenant.settings.days_recorded,
        syncs=service.connectors.statuses(name),
    )
    if (parts := service.parts) is None:
        return status
    loader = parts.loaders.of(tenant)
    status.files = dict(Counter(file.status for file in loader.corpus.files))
    status.changed_at = latest.at if (latest := loader.history.latest) else None
    if edition := loader.edition:
        status.corpus, status.tokens = edition.corpus.version, edition.tokenized.tokens
        status.mode, status.reason = edition.placement.mode, edition.placement.reason
        status.retrieval = edition.index.kind
        if edition.prefix.token_ids:
            health = parts.runtime.engine.health(edition.prefix)
            status.warm, status.warm_share = health.cold_reason is None, health.warm_share
            status.cold_starts = health.cold_starts
    return status


def _refusals(service: Service) -> list[Refusals]:
    activity = service.activity
    found = (
        Refusals(tenant or None, status, activity.refusals[tenant, status], at)
        for (tenant, status), at in activity.last_refused.items()
    )
    return sorted(found, key=lambda each: -each.last_at)
