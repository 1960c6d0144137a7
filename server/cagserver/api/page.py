"""The web page and the widget: files that hold no data, so they need no key, and the brand."""

import base64
import gzip
import hashlib
import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.responses import FileResponse, HTMLResponse, JSONResponse
from starlette.staticfiles import StaticFiles

from cagserver.api.http.credentials import identify
from cagserver.api.http.middleware import service_of
from cagserver.errors import CagError

router = APIRouter(include_in_schema=False)

_STATIC = Path(__file__).with_name("static")
_FILES = StaticFiles(directory=_STATIC)
_POLICY = (
    "default-src 'none'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
    # Last, so that the page can add to it.
    "script-src 'self'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer a browser may send `Origin: null`, which a keyless server refuses.
    "Referrer-Policy": "same-origin",
    # Or an upgrade could mix old modules with new ones.
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
    # The widget loads on any site, so that it can say there that the site is not allowed.
    "Access-Control-Allow-Origin": "*",
    "Cross-Origin-Resource-Policy": "cross-origin",
}


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    """It names each file with its version, so that a later visit need ask for none of them."""
    scripts = [file.relative_to(_STATIC).as_posix() for file in sorted(_STATIC.glob("js/**/*.js"))]
    import_map = json.dumps(
        {"imports": {f"./static/{each}": f"./{_url(each)}" for each in scripts}}
    )
    html = (_STATIC / "index.html").read_text()
    html = re.sub(r'static/([^"]+)', lambda found: _url(found[1]), html)
    html = html.replace('"importmap">', f'"importmap">{import_map}')
    digest = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
    policy = f"{_HEADERS['Content-Security-Policy']} 'sha256-{digest}'"
    return HTMLResponse(html, headers=_HEADERS | {"Content-Security-Policy": policy})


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
    headers = _HEADERS
    if isinstance(response, FileResponse):
        version, gzipped = _packed(Path(response.path))
        if request.query_params.get("v") == version:
            headers = headers | {"Cache-Control": "max-age=31536000, immutable"}
        if "gzip" in request.headers.get("accept-encoding", ""):
            encoded = {"ETag": f"W/{response.headers['etag']}", "Content-Encoding": "gzip"}
            response = Response(gzipped, 200, encoded, response.media_type)
    response.headers.update(headers)
    return response


def _url(path: str) -> str:
    version, _ = _packed(_STATIC / path)
    return f"static/{path}?v={version}"


def _packed(file: Path) -> tuple[str, bytes]:
    """A hash of its content, and the content gzipped."""
    return _packed_as_of(file, file.stat().st_mtime_ns)


@lru_cache(256)
def _packed_as_of(file: Path, changed_at: int) -> tuple[str, bytes]:
    """Once for each change to a file, since anyone may ask for it."""
    content = file.read_bytes()
    return hashlib.sha256(content).hexdigest()[:12], gzip.compress(content)
