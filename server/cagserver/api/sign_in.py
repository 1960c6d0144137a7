"""The routes that the web page signs people in and out with."""

import logging
import re
import secrets
import time
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from cagserver.api.http.credentials import ATTEMPT, SESSION, refuse_other_sites, session_token
from cagserver.api.http.middleware import service_of
from cagserver.auth.groups import Person
from cagserver.errors import CagError, Forbidden, NotFound, Unauthorized

if TYPE_CHECKING:
    from cagserver.auth.sign_in.flow import SignIn

log = logging.getLogger(__name__)
router = APIRouter(prefix="/auth", include_in_schema=False)

_PAGE = r"^https?://[A-Za-z0-9_.:\[\]-]+/([A-Za-z0-9_.~%+@=-]+/)*$"
Page = Annotated[str, Query(max_length=1000, pattern=_PAGE)]
"""The page says where it is, since a proxy hides the scheme and the path from the server. A false
address gains nothing: the provider sends people back only to those that are registered with it."""

_CALLBACK = "auth/callback"
_ATTEMPT_SECONDS = 900
_FAILURE = "cag_sign_in_failure"
"""A cookie takes the message to the page. In a link, anybody could write one."""
_PRIVATE = {"Cache-Control": "no-store"}


@router.get("/session")
async def session(request: Request) -> Response:
    """Whether there is sign-in, who is signed in, and why the last try failed."""
    person = None
    is_offered = service_of(request).settings.sign_in is not None
    if is_offered and (token := session_token(request.headers)):
        person = await _sign_in(request).sessions.find(token)
    failure = unquote(request.cookies.get(_FAILURE, "")) or None
    body = {"offered": is_offered, "person": person and _described(person), "failure": failure}
    response = JSONResponse(body, headers=_PRIVATE)
    if failure:
        response.set_cookie(_FAILURE, max_age=0, path=None)
    return response


@router.post("/sign-in")
async def begin(request: Request, page: Page, afresh: bool = False) -> Response:
    refuse_other_sites(request.headers)
    url, secret = await _sign_in(request).begin(page + _CALLBACK, afresh=afresh)
    response = JSONResponse({"url": url}, headers=_PRIVATE)
    ATTEMPT.write(response, page, f"{secret}.{quote(page, safe='')}", _ATTEMPT_SECONDS)
    return response


@router.get("/callback")
async def callback(request: Request, state: str = "") -> Response:
    """Where the provider sends the browser back to."""
    sign_in, response = _sign_in(request), RedirectResponse("../", 303, _PRIVATE)
    name, value = ATTEMPT.read(request.headers) or ("", "")
    secret, _, page = unquote(value).partition(".")
    try:
        is_ours = re.fullmatch(_PAGE, page) and name == ATTEMPT.name_for(page)
        if not (is_ours and sign_in.began_with(secret, state)):
            raise Unauthorized("This sign-in has timed out, or began in another browser or tab.")
        person = await sign_in.finish(secret, _code(request), page + _CALLBACK)
        token = secrets.token_urlsafe(32)
        await sign_in.sessions.open(f"{SESSION.name_for(page)}={token}", person)
    except CagError as error:
        if not isinstance(error, Forbidden):  # which names the person
            log.warning("A sign-in failed. %s", error)
        message = quote(str(error)[:300], safe="", errors="replace")
        response.set_cookie(_FAILURE, message, max_age=60, path=None, httponly=True)
    else:
        ATTEMPT.clear(response, page)
        SESSION.write(response, page, token, person.expires - time.time())
    return response


@router.post("/sign-out")
async def end(request: Request, page: Page) -> Response:
    refuse_other_sites(request.headers)
    if token := session_token(request.headers):
        await _sign_in(request).sessions.end(token)
    response = JSONResponse({}, headers=_PRIVATE)
    SESSION.clear(response, page)
    return response


def _sign_in(request: Request) -> "SignIn":
    if (sign_in := service_of(request).sign_in) is None:
        raise NotFound("This server has no sign-in. The operator can add [sign_in] to cag.toml.")
    return sign_in


def _code(request: Request) -> str:
    given = request.query_params
    if "code" not in given:
        cause = given.get("error_description") or given.get("error") or "it gave no reason"
        raise Unauthorized(f"The provider did not sign you in ({cause[:200].rstrip('.')}).")
    return given["code"]


def _described(person: Person) -> dict[str, Any]:
    return {
        "id": person.id,
        "name": person.name,
        "tenants": person.tenants,
        "admin": person.is_admin,
    }
