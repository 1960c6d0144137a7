"""E-mail and web archives, whose parts are converted as files of their own would be."""

import base64
import email
import email.policy
import mimetypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from email.errors import CloseBoundaryNotFoundDefect, MissingHeaderBodySeparatorDefect
from email.headerregistry import HeaderRegistry
from email.message import Message
from typing import Any

from cagserver.documents.conversion import PICTURES, Conversion, Unreadable
from cagserver.documents.filetypes import ONLY_LINKS, refusal, suffix_of
from cagserver.documents.formats.encodings import codec_for, decode
from cagserver.documents.formats.titles import public_url
from cagserver.documents.formats.web import convert_html

Convert = Callable[[bytes, str], Conversion]

# Headers are taken as text. Their parsers fail on a bad address, and read 3:00 PM as 03:00.
_AS_TEXT = HeaderRegistry(use_default_map=False)
_POLICY = email.policy.default.clone(header_factory=lambda *header: _AS_TEXT(*header).strip())
_DEFECTS = {
    CloseBoundaryNotFoundDefect: "its end is missing; save it again",
    MissingHeaderBodySeparatorDefect: "a broken header turns the rest into text; save it again",
}


def convert_mail(data: bytes, convert: Convert) -> Conversion:
    message = _parsed(data)
    if message.get_content_type() in ("multipart/encrypted", "application/pkcs7-mime"):
        raise Unreadable("encrypted; save a decrypted copy")
    if _is_web_archive(message):
        return _web_archive(message, convert)
    whole = Conversion.joined([_headers(message), *_parts(message, convert)])
    return replace(whole, title=" ".join(str(message["Subject"] or "").split()))


def _parsed(data: bytes) -> Message:
    return email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=_POLICY)


def _is_web_archive(message: Message) -> bool:
    """A saved page has a mail's form, but says where it was, and is addressed to no one."""
    page = next((part for part in message.walk() if not part.is_multipart()), message)
    is_page = page.get_content_type() == "text/html" and bool(page["Content-Location"])
    return is_page and not (message["To"] or message["Cc"])


def _web_archive(message: Any, convert: Convert) -> Conversion:
    """The page with its frames, such as a workbook's sheets. The rest is how it looks."""
    parts = [part for part in message.walk() if not part.is_multipart()]
    stylesheets = {_location(part): part for part in parts if part.get_content_type() == "text/css"}

    def stylesheet(link: str) -> str:
        part = stylesheets.get(link)
        return part.get_payload(decode=True).decode(errors="replace") if part else ""

    page, *others = [
        convert_html(_body(part), stylesheet=stylesheet)
        if part.get_content_type() == "text/html"
        else _attachment(part, convert)
        for part in parts
        if part.get_content_type() == "text/html" or _is_attached(part)
    ]
    whole = Conversion.joined([page, *(each for each in others if each.reason != ONLY_LINKS)])
    url = page.url or public_url(_location(parts[0]))
    return replace(page, text=whole.text, reason=whole.reason, url=url)


def _location(part: Any) -> str:
    return "".join(str(part["Content-Location"] or "").split())


def _headers(message: Message) -> Conversion:
    lines = [f"{name}: {message[name]}" for name in ("From", "To", "Cc", "Date") if message[name]]
    return Conversion.of([message["Subject"] and f"# {message['Subject']}", "\n".join(lines)])


def _parts(part: Any, convert: Convert) -> Iterator[Conversion]:
    kind = part.get_content_type()
    yield from (Conversion(reason=_DEFECTS.get(type(defect))) for defect in part.defects)
    if kind == "multipart/alternative" and part.is_multipart():
        versions = (
            Conversion.joined(list(_parts(child, convert)))
            for child in reversed(part.get_payload())  # the richest comes last
            if child.get_content_type() != "text/calendar"
        )
        yield next((version for version in versions if version.text), Conversion())
    elif part.is_multipart():
        for child in part.get_payload():
            if kind == "message/rfc822":
                if part.get("Content-Transfer-Encoding", "").lower() == "base64":
                    child = _parsed(base64.b64decode(child.get_payload()))
                yield _headers(child)
            yield from _parts(child, convert)
    elif kind in ("text/plain", "text/html") and not part.get_filename():
        body = _body(part)
        text = body.text.replace("\r\n", "\n").strip()
        yield convert_html(body, of_site=False) if kind == "text/html" else replace(body, text=text)
    elif _belongs_to_body(part) and kind.startswith(("image/", "text/css")):
        yield Conversion(reason=None if kind == "text/css" else PICTURES)
    elif not kind.endswith("-signature"):
        yield _attachment(part, convert)


def _belongs_to_body(part: Any) -> bool:
    return bool(part["Content-ID"] or part["Content-Location"]) and not _is_attached(part)


def _is_attached(part: Message) -> bool:
    return part.get_content_disposition() == "attachment"


def _body(part: Any) -> Conversion:
    data, charset = part.get_payload(decode=True), part.get_content_charset("us-ascii")
    if charset != "us-ascii":  # which is also what a sender gets who does not say
        with suppress(LookupError, ValueError):  # a label such as unknown-8bit
            text = data.decode(codec_for(charset), errors="replace")
            lost = f"some letters are not {charset}" if "\ufffd" in text else None
            return Conversion(text, reason=lost)
    return decode(data)


def _attachment(part: Any, convert: Convert) -> Conversion:
    name = (
        part.get_filename() or f"unnamed{mimetypes.guess_extension(part.get_content_type()) or ''}"
    )
    name = " ".join(name.split())
    if verdict := refusal(suffix_of(name)):
        result = Conversion(reason=verdict[1].partition(";")[0])
    else:
        result = convert(part.get_payload(decode=True), suffix_of(name))
    return Conversion(
        result.text and f"## Attachment: {name}\n\n{result.text}",
        reason=result.reason and f"attachment {name}: {result.reason}",
    )
