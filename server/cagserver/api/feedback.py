"""Ratings from anyone who may ask; gaps and corrections for editors; the log for the operator."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Field, StringConstraints

from cagserver.api.admin import Admin, Limit
from cagserver.api.http.bodies import Body, read_body, takes
from cagserver.api.http.middleware import principal_of, service_of
from cagserver.app import feedback
from cagserver.app.feedback import LogPage
from cagserver.app.privacy import Privacy, privacy
from cagserver.app.questions.gaps import MOST_LISTED, GapList
from cagserver.app.questions.recorder import LONGEST_QUESTION
from cagserver.app.uploads import Uploaded
from cagserver.prompt.events import Verdict
from cagserver.records.questions.log import Filter, LogEntry
from cagserver.records.questions.writing import Rating

router = APIRouter()

_DIGEST = "^[0-9a-f]{32}$"
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
GapIds = Annotated[
    tuple[Annotated[str, Field(pattern=_DIGEST)], ...], Field(max_length=MOST_LISTED)
]
Before = Annotated[str | None, Query(pattern=_DIGEST, description="A page's `next`.")]

_COLUMNS = [each.name for each in fields(LogEntry)]
_SIGN = r"[=+\-@＝＋－＠]"
_STARTS_A_FORMULA = re.compile(
    rf"^(?=[\t\r]|\s*{_SIGN})"
    # Where lists are parted by semicolons, Excel sees no quotes, and starts cells within ours.
    rf'|(?<=[;\t\r\n])(?=[ "]*{_SIGN}[^;\t\r\n]*[(|!])'
)


class FeedbackRequest(Body):
    id: str = Field(max_length=200, description="The reply's.")
    rating: Rating
    comment: str = Field("", max_length=2000)


class DismissRequest(Body):
    ids: GapIds = Field(description="A gap's.")


class TenantDismissRequest(DismissRequest):
    tenant: str


class CorrectionRequest(Body):
    question: Text = Field(max_length=LONGEST_QUESTION)
    answer: Text = Field(max_length=50_000, description="Markdown.")
    closes: GapIds = Field((), description="The `ids` of a gap that it answers.")


@dataclass(frozen=True)
class Rated:
    id: str
    rating: Rating


@dataclass(frozen=True)
class Dismissed:
    dismissed: bool = True


async def _filter(
    search: Annotated[str, Query(max_length=200)] = "",
    verdict: Verdict | None = None,
    rating: Rating | None = None,
) -> Filter:
    return Filter(search, verdict, (rating,) if rating else ())


Wanted = Annotated[Filter, Depends(_filter)]


@router.get("/v1/privacy")
async def read_privacy(request: Request) -> Privacy:
    """What to tell people before they ask. It counts against no rate."""
    return privacy(principal_of(request))


@router.post("/v1/feedback", openapi_extra=takes(FeedbackRequest))
async def rate(request: Request) -> Rated:
    """Rate a reply. A later rating replaces an earlier one, with its comment."""
    body = await read_body(request, FeedbackRequest)
    service, principal = service_of(request), principal_of(request)
    await feedback.rate(service, principal, body.id, body.rating, body.comment.strip())
    return Rated(body.id, body.rating)


@router.get("/v1/feedback")
async def list_ratings(
    request: Request, rating: Rating | None = None, before: Before = None, limit: Limit = 50
) -> LogPage:
    """For editors: the replies that were rated, the latest first."""
    service, principal = service_of(request), principal_of(request)
    return await feedback.own_ratings(service, principal, rating, before, limit)


@router.get("/v1/gaps")
async def list_own_gaps(request: Request, limit: Limit = 100) -> GapList:
    """For editors: what was declined, unsupported or rated down, the most asked first."""
    return await feedback.own_gaps(service_of(request), principal_of(request), limit)


@router.post("/v1/gaps/dismiss", openapi_extra=takes(DismissRequest))
async def dismiss_own_gap(request: Request) -> Dismissed:
    """For editors: take a gap off the list, until it is asked again."""
    body = await read_body(request, DismissRequest)
    tenant = principal_of(request).current_tenant("editor")
    await service_of(request).running().questions.gaps.close(tenant, body.ids)
    return Dismissed()


@router.post("/v1/corrections", openapi_extra=takes(CorrectionRequest))
async def correct(request: Request) -> Uploaded:
    """For editors: save a question and its answer as an upload. Returns once it is live."""
    body = await read_body(request, CorrectionRequest)
    service, principal = service_of(request), principal_of(request)
    return await feedback.correct(service, principal, body.question, body.answer, body.closes)


@router.get("/admin/gaps")
async def list_gaps(service: Admin, tenant: str | None = None, limit: Limit = 100) -> GapList:
    """What was declined, unsupported or rated down, grouped by meaning, the most asked first."""
    return await feedback.all_gaps(service, tenant, limit)


@router.post("/admin/gaps/dismiss", openapi_extra=takes(TenantDismissRequest))
async def dismiss_gap(request: Request, service: Admin) -> Dismissed:
    """Take a gap off the list, until it is asked again."""
    body = await read_body(request, TenantDismissRequest)
    await service.running().questions.gaps.close(service.tenants.named(body.tenant)[0], body.ids)
    return Dismissed()


@router.get("/admin/log")
async def read_log(
    service: Admin,
    wanted: Wanted,
    tenant: str | None = None,
    before: Before = None,
    limit: Limit = 50,
) -> LogPage:
    """The recorded questions with their answers, the latest first."""
    return await feedback.read_log(service, service.tenants.named(tenant), wanted, before, limit)


@router.get(
    "/admin/log.csv",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/csv": {}}}},
)
async def export_log(
    service: Admin, wanted: Wanted, tenant: str | None = None
) -> StreamingResponse:
    """All that `/admin/log` finds. What a spreadsheet would take for a formula follows a `'`."""
    parts = feedback.whole_log(service, service.tenants.named(tenant), wanted)
    first: list[LogEntry] = await anext(parts, [])  # so that an outage still gets its HTTP status

    async def lines() -> AsyncIterator[str]:
        # Without the mark, Excel does not read it as UTF-8.
        yield "\ufeff" + _csv([_COLUMNS, *map(_cells, first)])
        async for entries in parts:
            yield _csv(map(_cells, entries))

    headers = {"Content-Disposition": 'attachment; filename="log.csv"', "Cache-Control": "no-store"}
    return StreamingResponse(lines(), headers=headers, media_type="text/csv")


def _cells(entry: LogEntry) -> list[str]:
    at = datetime.fromtimestamp(entry.at, UTC).isoformat(timespec="seconds")
    values = vars(entry) | {"at": at, "sources": "\n".join(entry.sources)}
    return [_STARTS_A_FORMULA.sub("'", "" if v is None else str(v)) for v in values.values()]


def _csv(rows: Iterable[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()
