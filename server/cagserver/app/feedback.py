"""Ratings, gaps, corrections and the log, by whichever route or protocol they were asked for."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection

from cagserver.app import uploads
from cagserver.app.privacy import may_keep
from cagserver.app.questions.gaps import GapList, ranked
from cagserver.app.questions.recorder import WRITE_SECONDS
from cagserver.app.service import Service
from cagserver.auth.principals import Principal
from cagserver.auth.tenants import Tenant
from cagserver.cache.key import question_digest
from cagserver.errors import NotFound
from cagserver.records.questions import log, writing
from cagserver.records.questions.ids import AFTER_ALL, bare_id
from cagserver.records.questions.log import Filter, LogEntry
from cagserver.records.questions.writing import Rating
from cagserver.records.tables import replies, tenants_in

_WAITS_FOR_ANOTHER_SERVER = (WRITE_SECONDS, WRITE_SECONDS, 4 * WRITE_SECONDS)
_EXPORTED_AT_ONCE = 1000
_FIRST_WINDOW = 2000
_MARKUP = re.compile(r"[\\<\[]")
"""These could make a comment or a link, and so hide the text that follows."""


@dataclass(frozen=True)
class LogPage:
    entries: list[LogEntry]
    next: str | None
    """The `before` of the next page. None on the last."""


async def rate(
    service: Service, principal: Principal, reply_id: str, rating: Rating, comment: str
) -> None:
    tenant, running = principal.current_tenant("public"), service.running()
    id = bare_id(reply_id)
    if id and tenant.settings.days_recorded:
        comment = comment if await may_keep(principal, comment) else ""

        def work(connection: Connection) -> bool:
            is_shown = id >= running.expiry.first_reply(connection, tenant)
            return is_shown and writing.rate(connection, tenant.name, id, rating, comment)

        for wait in (0, *(_WAITS_FOR_ANOTHER_SERVER if service.settings.database_url else ())):
            await asyncio.sleep(wait)
            await running.questions.recorder.flush()
            if await running.questions.records.transact(work):
                return
    raise NotFound(
        "No recorded reply has this id. Send the `id` of a finished reply. Some questions are "
        "never recorded, and the others only for a time.",
        param="id",
    )


async def all_gaps(service: Service, tenant: str | None, limit: int) -> GapList:
    """For the operator. A tenant of None stands for all of them."""
    gaps = service.running().questions.gaps
    lists = [await gaps.of(each) for each in await _asked(service, service.tenants.named(tenant))]
    found = ranked([gap for each in lists for gap in each.gaps])
    return GapList(found[:limit], sum(each.ungrouped for each in lists))


async def own_gaps(service: Service, principal: Principal, limit: int) -> GapList:
    found = await service.running().questions.gaps.of(principal.current_tenant("editor"))
    principal.current_tenant("editor")
    return GapList(found.gaps[:limit], found.ungrouped)


async def correct(
    service: Service, principal: Principal, question: str, answer: str, closes: Sequence[str]
) -> uploads.Uploaded:
    """Saves an editor's answer as an upload. A later one to the same question replaces it."""
    digest, heading = question_digest(question), " ".join(question.split())
    words = "-".join(re.findall(r"[^\W_]+", heading.lower()))[:40].strip("-")
    name = "-".join(filter(None, ["answer", words, digest[:8]])) + ".md"
    text = "# " + _MARKUP.sub(r"\\\g<0>", heading) + f"\n\n{answer}\n"
    try:
        uploads.checked_name(principal, name)
    except uploads.UnreadableUpload:
        raise uploads.UnreadableUpload(
            f"This answer would be saved as the upload {name}, which include or exclude keeps "
            "out. The operator can let in answer-*.md."
        ) from None
    uploaded = await uploads.upload(service, principal, name, text.encode())
    gaps = service.running().questions.gaps
    await gaps.close(principal.current_tenant("editor"), [digest, *closes])
    return uploaded


async def own_ratings(
    service: Service, principal: Principal, rating: Rating | None, before: str | None, limit: int
) -> LogPage:
    wanted = Filter(ratings=(rating,) if rating else ("up", "down"))
    page = await read_log(service, [principal.current_tenant("editor")], wanted, before, limit)
    principal.current_tenant("editor")
    return page


async def read_log(
    service: Service, tenants: Sequence[Tenant], wanted: Filter, before: str | None, limit: int
) -> LogPage:
    """The latest first."""
    found: list[LogEntry] = []
    for tenant in await _asked(service, tenants):
        enough = len(found) + limit + 1
        parts = _parts(service, tenant, wanted, before or AFTER_ALL, limit + 1)
        async with contextlib.aclosing(parts):
            async for entries in parts:
                found += entries
                if len(found) >= enough:
                    break
    found.sort(key=lambda entry: entry.id, reverse=True)
    return LogPage(found[:limit], found[limit - 1].id if len(found) > limit else None)


async def whole_log(
    service: Service, tenants: Sequence[Tenant], wanted: Filter
) -> AsyncIterator[list[LogEntry]]:
    """Tenant by tenant, in parts."""
    for tenant in await _asked(service, tenants):
        async for entries in _parts(service, tenant, wanted, AFTER_ALL, _EXPORTED_AT_ONCE):
            yield entries


async def _asked(service: Service, tenants: Sequence[Tenant]) -> list[Tenant]:
    """Those that have replies, once the latest are written."""
    questions = service.running().questions
    await questions.recorder.upkeep()
    names = await questions.records.transact(partial(tenants_in, table=replies))
    return [tenant for tenant in tenants if tenant.name in names]


async def _parts(
    service: Service, tenant: Tenant, wanted: Filter, start: str, limit: int
) -> AsyncGenerator[list[LogEntry], None]:
    running = service.running()
    transact = running.questions.records.transact

    def read(
        connection: Connection, before: str, likely: list[str] | None = None, window: int = 0
    ) -> tuple[list[LogEntry], str | None]:
        since = running.expiry.first_reply(connection, tenant)
        return log.read(connection, tenant.name, wanted, since, before, limit, likely, window)

    # A common word fills its page from the latest few, sooner than the index could be read.
    entries, before = await transact(partial(read, before=start, window=_FIRST_WINDOW))
    yield entries
    if before:
        likely = await transact(partial(log.candidates, tenant=tenant.name, wanted=wanted))
    while before:
        entries, before = await transact(partial(read, before=before, likely=likely))
        yield entries
