"""All that is wrong with a running server, each with how much it matters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from cagserver.app.library import fate_of
from cagserver.app.service import Running, Service
from cagserver.auth.tenants import Tenant
from cagserver.corpus.loader import Loader

Severity = Literal["error", "warning", "note"]
"""An error means that questions go unanswered. A note is about a file that is served."""

_FILES_NAMED = 10


@dataclass(frozen=True)
class Problem:
    severity: Severity
    text: str
    tenant: str | None = None
    is_about_files: bool = False

    def __str__(self) -> str:
        return f"{self.tenant}: {self.text}" if self.tenant else self.text


def find_problems(service: Service) -> list[Problem]:
    """The worst first."""
    found = list(_of_server(service))
    found += [each for tenant in service.tenants for each in _of_tenant(service, tenant)]
    if parts := service.parts:
        editions = {each.tenant.name: each.edition for each in parts.loaders if each.edition}
        wishes = {name: (e.options.mode, e.tokenized.tokens) for name, e in editions.items()}
        advice = service.kv_dtype.advice(wishes, parts.runtime.engine.capacity)
        found += [Problem("warning", text, name) for name, text in advice.items()]
    ranks = get_args(Severity)
    return sorted(found, key=lambda each: (ranks.index(each.severity), each.is_about_files))


def _of_server(service: Service) -> Iterator[Problem]:
    faults = [service.tenants.trouble, service.state_fault, service.rates.fault]
    faults += [service.tenants.advice, *(service.sign_in.faults if service.sign_in else ())]
    if parts := service.parts:
        engine, store = parts.runtime.engine, parts.caches.store
        if engine.fault:
            yield Problem("error", engine.fault)
        if fault := parts.grounding.checker.fault:
            faults.append(f"Answers cannot be checked for now. {fault}")
        faults.append(store.fault and f"The answer cache is failing. {store.fault}")
        faults += [parts.caches.semantic.fault, service.kv_dtype.failure, *parts.eraser.faults]
        faults += [*parts.questions.recorder.faults, *parts.owners.warnings, *parts.expiry.warnings]
        if engine.attention.is_fallback:
            detail = engine.attention.detail
            faults.append(f"Attention fell back to stock, which is slower. {detail}")
    yield from (Problem("warning", fault) for fault in faults if fault)


def _of_tenant(service: Service, tenant: Tenant) -> Iterator[Problem]:
    name = tenant.name
    warnings = [each.warning for each in service.connectors.statuses(name)]
    if parts := service.parts:
        loader = parts.loaders.of(tenant)
        if loader.trouble:
            severity: Severity = "warning" if loader.edition else "error"
            yield Problem(severity, f"{loader.trouble} {_what_answers(loader)}", name)
        if loader.edition and (symptom := parts.watchdog.warning(loader)):
            yield Problem("error" if parts.watchdog.persists(loader) else "warning", symptom, name)
        warnings += _slowdowns(loader, parts)
        yield from _of_files(loader)
    if stamped := service.activity.counts[name]["stamped_misses"]:
        warnings.append(
            f"{stamped} repeated questions missed the cache because their system "
            "messages differ only in digits. If a client stamps the time there, turn that off."
        )
    yield from (Problem("warning", warning, name) for warning in warnings if warning)


def _what_answers(loader: Loader) -> str:
    if loader.edition is None:
        return "Requests get 503."
    if loader.grace_seconds is not None:
        return f"The last good corpus answers for {loader.grace_seconds:.0f} s more."
    if loader.setback == "too_large":
        return "What fits is up to date, and the rest is left out."
    if loader.setback == "not_warm":
        return "The documents are up to date."
    return "The last good corpus answers, less what has changed since."


def _slowdowns(loader: Loader, parts: Running) -> Iterator[str]:
    if loader.embedding_trouble:
        yield f"Search goes by words alone for now. {loader.embedding_trouble}"
    if (edition := loader.edition) is None:
        return
    if edition.placement.temporary:
        yield f"Retrieval answers for now: {edition.placement.reason}"
    if edition.prefix.token_ids and (
        why := parts.runtime.engine.health(edition.prefix).cold_reason
    ):
        yield f"The corpus is cold. {why}"


def _of_files(loader: Loader) -> Iterator[Problem]:
    name = loader.tenant.name
    files = [file for file in loader.corpus.files if file.status != "ignored" and file.reason]
    files.sort(key=lambda file: (file.status != "failed", fate_of(file) == "ocr"))
    severities: list[Severity] = ["warning" if f.status == "failed" else "note" for f in files]
    verbs = {"failed": " failed", "doubtful": " needs a look"}
    for file, severity in zip(files[:_FILES_NAMED], severities, strict=False):
        text = f"{file.path}{verbs.get(fate_of(file), '')}: {file.reason}"
        yield Problem(severity, text, name, is_about_files=True)
    if rest := severities[_FILES_NAMED:]:
        text = f"{len(rest)} more files need a look; see `cag check`, or Documents on the page."
        yield Problem(rest[0], text, name, is_about_files=True)
