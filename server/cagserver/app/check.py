"""What a server would make of the documents, worked out without a server or the weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from cagserver.app.stack import Choice
from cagserver.corpus.edition import FileStatus, instructions_of, measure
from cagserver.corpus.planning import plan
from cagserver.documents.corpus import Corpus
from cagserver.documents.folders import Folders
from cagserver.engines.embedded import kv_budget_bytes
from cagserver.errors import CagError
from cagserver.models.files import GIB
from cagserver.prompt import system_text
from cagserver.settings import Mode, Settings, TenantSettings


@dataclass(frozen=True)
class TenantCheck:
    name: str
    mode: Mode | None
    reason: str | None
    tokens: int
    kv_bytes: int
    documents: list[FileStatus]
    problems: list[str]


@dataclass(frozen=True)
class Check:
    model: str
    machine: str
    window: int
    kv_budget_bytes: int
    tenants: list[TenantCheck]


def texts(settings: Settings) -> Iterator[tuple[str, str, list[str]]]:
    """Each tenant's name, system message and problems."""
    for name, options in settings.resolved_tenants().items():
        corpus, problems = _read(options, settings)
        yield name, system_text(instructions_of(options), corpus.documents), problems


def check(settings: Settings, card_bytes: int | None) -> Check:
    tenants = settings.resolved_tenants()
    readings = {name: _read(options, settings) for name, options in tenants.items()}
    choice = Choice.make(settings, card_bytes)
    shape, card = choice.shape, choice.card_bytes
    value_bytes = 4 if settings.dtype == "float32" else 2
    weight_bytes = shape.parameters * (shape.quantised_bits or 8 * value_bytes) // 8
    budget = settings.kv_bytes or kv_budget_bytes(
        "cuda" if card else "cpu", weight_bytes, memory_bytes=card
    )
    token_bytes = shape.kv_values_per_token * value_bytes
    manuscripts = {
        name: measure(readings[name][0], options, choice.template, shape.window)
        for name, options in tenants.items()
    }
    wishes = {n: (tenants[n].mode, m.tokens) for n, m in manuscripts.items() if m.corpus.documents}
    placements = plan(wishes, shape.window, budget // token_bytes)
    checks = []
    for name, manuscript in manuscripts.items():
        placement, problems = placements.get(name), readings[name][1]
        checks.append(
            TenantCheck(
                name,
                placement.mode if placement else None,
                placement.reason if placement else None,
                manuscript.tokens,
                manuscript.tokens * token_bytes,
                manuscript.files(),
                problems + ([placement.refusal] if placement and placement.refused else []),
            )
        )
    machine = f"a {card / GIB:.0f} GB card" if card else "this machine's CPU"
    return Check(choice.model, machine, shape.window, budget, checks)


def _read(options: TenantSettings, settings: Settings) -> tuple[Corpus, list[str]]:
    """Leaves the state folder alone, as a server may be using it."""
    folders = Folders.of(options, settings, conversions=None)
    corpus, errors = Corpus(()), []
    try:
        corpus, _ = folders.read()
        folders.require_documents(corpus)
    except CagError as error:
        errors.append(str(error))
    failures = [f"{file.path}: {file.reason}" for file in corpus.files if file.status == "failed"]
    return corpus, failures or errors
