"""E-mail, whose body and attachments are converted as files of their own would be."""

import email
import email.policy
import mimetypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.message import Message
from typing import Any

from cagserver.knowledge.reading.conversion import Conversion, Unreadable
from cagserver.knowledge.reading.filetypes import refusal, suffix_of
from cagserver.knowledge.reading.formats.text import decode
from cagserver.knowledge.reading.formats.web import convert_html

Convert = Callable[[bytes, str], Conversion]


def convert_mail(data: bytes, convert: Convert) -> Conversion:
    message = email.message_from_bytes(
        data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=email.policy.default
    )
    if message.get_content_type() in ("multipart/encrypted", "application/pkcs7-mime"):
        raise Unreadable("encrypted; save a decrypted copy")
    return _joined([_headers(message), *_parts(message, convert)])


def _joined(parts: list[Conversion]) -> Conversion:
    return Conversion.of((part.text for part in parts), (p.reason for p in parts if p.reason))


def _headers(message: Message) -> Conversion:
    lines = [f"{name}: {message[name]}" for name in ("From", "To", "Cc", "Date") if message[name]]
    return Conversion.of([message["Subject"] and f"# {message['Subject']}", "\n".join(lines)])


def _parts(part: Any, convert: Convert) -> Iterator[Conversion]:
    kind = part.get_content_type()
    if kind == "multipart/alternative" and part.is_multipart():
        versions = (_joined(list(_parts(child, convert))) for child in part.get_payload()[::-1]
                    if child.get_content_type() != "text/calendar")  # fmt: skip
        yield next((version for version in versions if version.text), Conversion())
    elif part.is_multipart():
        for child in part.get_payload():
            if kind == "message/rfc822":
                yield _headers(child)
            yield from _parts(child, convert)
    elif kind in ("text/plain", "text/html") and not part.get_filename():
        text = _body(part).replace("\r\n", "\n")
        yield Conversion(convert_html(text) if kind == "text/html" else text.strip())
    elif not _is_decoration(part):
        yield _attachment(part, convert)


def _is_decoration(part: Any) -> bool:
    kind = part.get_content_type()
    shown_in_body = part["Content-ID"] or part["Content-Location"]
    return kind.endswith("-signature") or bool(
        shown_in_body and not part.is_attachment() and kind.startswith(("image/", "text/css"))
    )


def _body(part: Any) -> str:
    data: bytes = part.get_payload(decode=True)
    with suppress(LookupError, UnicodeDecodeError):
        charset = part.get_content_charset("utf-8")
        return data.decode("cp1252" if charset == "iso-8859-1" else charset)  # as mail clients do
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
