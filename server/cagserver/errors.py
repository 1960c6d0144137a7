"""Failures that a user can act on. Each message is one line that names the cause and the fix."""

import logging

log = logging.getLogger(__name__)


class CagError(Exception):
    """Shown as one line by the command line, and in OpenAI's error shape over HTTP."""

    status = 500
    code = "server_error"
    retry_after: int | None = None

    def __init__(
        self, message: str, *, param: str | None = None, status: int = 0, code: str = ""
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status or self.status, code or self.code


class BadRequest(CagError):
    status = 400
    code = "invalid_request"


class ContextTooLong(BadRequest):
    code = "context_length_exceeded"


class Unauthorized(CagError):
    status = 401
    code = "invalid_api_key"


class Forbidden(CagError):
    status = 403
    code = "forbidden"


class NotFound(CagError):
    status = 404
    code = "not_found"


class TooLarge(CagError):
    status = 413
    code = "request_too_large"


class Overloaded(CagError):
    status = 429
    code = "rate_limit_exceeded"
    retry_after = 2


class Unavailable(CagError):
    status = 503
    code = "unavailable"
    retry_after = 5


def explained(error: BaseException) -> CagError:
    """An unforeseen failure goes to the log, as its text may not be a client's to see."""
    if isinstance(error, CagError):
        return error
    log.error("An unforeseen failure.", exc_info=error)
    return CagError("The server failed unexpectedly. Its log has the cause.")


def first_line(error: BaseException | str) -> str:
    """A library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200]
