"""E-mail, whose body and attachments are converted as files of their own would be."""

import email
import email.policy
import mimetypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from email.message import Message
from typing import Any

from cagserver.documents.conversion import PICTURES, Conversion, Unreadable
from cagserver.documents.filetypes import refusal, suffix_of
from cagserver.documents.formats.text import decode
from cagserver.documents.formats.web import convert_html

Convert = Callable[[bytes, str], Conversion]

# Mail clients write these labels, and mean the wider encodings.
_WIDER = {
    "iso-8859-1": "cp1252",
    "gb2312": "gb18030",
    "ks_c_5601-1987": "cp949",
    "shift_jis": "cp932",
    "windows-874": "cp874",
    "iso-8859-8-i": "cp1255",
}


def convert_mail(data: bytes, convert: Convert) -> Conversion:
    message = email.message_from_bytes(
        data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=email.policy.default
    )
    if message.get_content_type() in ("multipart/encrypted", "application/pkcs7-mime"):
        raise Unreadable("encrypted; save a decrypted copy")
    return Conversion.joined([_headers(message), *_parts(message, convert)])


def _headers(message: Message) -> Conversion:
    lines = [f"{name}: {message[name]}" for name in ("From", "To", "Cc", "Date") if message[name]]
    return Conversion.of([message["Subject"] and f"# {message['Subject']}", "\n".join(lines)])


def _parts(part: Any, convert: Convert) -> Iterator[Conversion]:
    kind = part.get_content_type()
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
                yield _headers(child)
            yield from _parts(child, convert)
    elif kind in ("text/plain", "text/html") and not part.get_filename():
        body = _body(part)
        text = body.text.replace("\r\n", "\n").strip()
        yield convert_html(body) if kind == "text/html" else replace(body, text=text)
    elif _belongs_to_body(part) and kind.startswith(("image/", "text/css")):
        yield Conversion(reason=None if kind == "text/css" else PICTURES)
    elif not kind.endswith("-signature"):
        yield _attachment(part, convert)


def _belongs_to_body(part: Any) -> bool:
    return bool(part["Content-ID"] or part["Content-Location"]) and not part.is_attachment()


def _body(part: Any) -> Conversion:
    data, charset = part.get_payload(decode=True), part.get_content_charset("us-ascii")
    if charset != "us-ascii":  # which is also what a sender gets who does not say
        with suppress(LookupError):  # a label such as unknown-8bit
            text = data.decode(_WIDER.get(charset, charset), errors="replace")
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
