"""Health, readiness and metrics."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from cagserver.api.http.middleware import service_of
from cagserver.app.metrics import exposition
from cagserver.app.status import why_not_ready
from cagserver.errors import Unavailable

router = APIRouter()


@dataclass(frozen=True)
class Health:
    status: str


@router.get("/healthz")
async def healthz() -> Health:
    """200 while the process is alive."""
    return Health("ok")


@router.get("/readyz")
async def readyz(request: Request) -> Health:
    """200 while the engine is up and the resident corpora are warm."""
    if reason := why_not_ready(service_of(request)):
        raise Unavailable(f"Not ready: {reason}. `cag status` tells more.")
    return Health("ready")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> PlainTextResponse:
    """Takes the admin key or the metrics key."""
    return PlainTextResponse(exposition(service_of(request)), media_type=CONTENT_TYPE_LATEST)
