"""The web page and the widget: files that hold no data, so they need no key, and the brand."""

import gzip
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.responses import FileResponse, JSONResponse
from starlette.staticfiles import StaticFiles

from cagserver.api.http.credentials import identify
from cagserver.api.http.middleware import service_of
from cagserver.errors import CagError

router = APIRouter(include_in_schema=False)

_FILES = StaticFiles(directory=Path(__file__).with_name("static"))
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer a browser may send `Origin: null`, which a keyless server refuses.
    "Referrer-Policy": "same-origin",
    # Revalidated on every load, so that an upgrade never mixes old modules with new ones.
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
    # The widget loads on any site, so that it can say there that the site is not allowed.
    "Access-Control-Allow-Origin": "*",
    "Cross-Origin-Resource-Policy": "cross-origin",
}


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return await static_file(request, "index.html")


@router.api_route("/widget.js", methods=["GET", "HEAD"])
async def widget(request: Request) -> Response:
    return await static_file(request, "widget.js")


@router.get("/brand")
async def brand(request: Request) -> Response:
    """The caller's tenant's. A stranger gets the top level's name and colour, to sign in under.

    It is open also so that a page view does not use up a visitor's questions.
    """
    service = service_of(request)
    top = service.settings
    shown: dict[str, object] = {"name": top.brand_name, "color": top.brand_color}
    with suppress(CagError):
        own = (await identify(service, request.headers, "public")).current_tenant("public").settings
        asked = own.suggested_questions
        shown = {"name": own.brand_name, "color": own.brand_color, "questions": asked}
    return JSONResponse(shown, headers={"Cache-Control": "no-store"})


@router.api_route("/static/{path:path}", methods=["GET", "HEAD"])
async def static_file(request: Request, path: str) -> Response:
    response = await _FILES.get_response(path, request.scope)
    if isinstance(response, FileResponse) and "gzip" in request.headers.get("accept-encoding", ""):
        etag = response.headers["etag"]
        headers = {"ETag": f"W/{etag}", "Content-Encoding": "gzip"}
        response = Response(_gzipped(str(response.path), etag), 200, headers, response.media_type)
    response.headers.update(_HEADERS)
    return response


@lru_cache(256)
def _gzipped(path: str, etag: str) -> bytes:
    """Once for each version of a file, since anyone may ask for it."""
    return gzip.compress(Path(path).read_bytes())
