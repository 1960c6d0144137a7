"""Picks a format by content first, since names lie.

A format's module is imported for its first file, as most of them load a large library.
"""

import re
from dataclasses import replace
from functools import partial

from cagserver.documents.conversion import ENCRYPTED, Conversion, Unreadable, well_formed
from cagserver.documents.filetypes import EXPORTS, HTML, MAIL, is_picture, needs_converter
from cagserver.documents.formats.encodings import decode
from cagserver.documents.ocr.scans import Recognize, postpone
from cagserver.errors import first_line

_HEADERS = re.compile(r"\s*(?:[\w-]+:.*\n(?:[ \t].*\n)*)*?(?:MIME-Version|Content-Type):", re.I)
_OFFICE_XML = re.compile(r"<(?:\w+:)?(?:Workbook|wordDocument|package)\s+xmlns")
_PAGE = re.compile(r"<(?:html|body|table|p|div|h1)[\s>]", re.I)


def convert(
    data: bytes, suffix: str, max_unpacked_bytes: int, recognize: Recognize = postpone
) -> Conversion:
    """Gives text or a reason, whatever the bytes are. Only the machine's faults are raised."""
    try:
        if not needs_converter(data, suffix):
            from cagserver.documents.formats.text import convert_text

            return convert_text(data, suffix)
        result = _by_content(data, suffix, max_unpacked_bytes, recognize)
    except Unreadable as error:
        return Conversion(reason=str(error))
    except (MemoryError, ImportError):
        raise
    except RecursionError:
        return Conversion(reason="nested too deeply; save it with a simpler structure")
    except Exception as error:  # each parser has its own ways to reject a damaged file
        detail = first_line(error).rstrip(".")
        return Conversion(reason=f"damaged or not valid ({detail}); open it and save it anew")
    if len(result.text) > max_unpacked_bytes:
        return Conversion(reason="its text is too long; split it or raise max_unpacked_bytes")
    if not result.text.strip():
        lost = result.reason or "pictures and scripts are not read"
        return Conversion(reason=f"holds no text; {lost}")
    # One character for one, so that the pages start where they did.
    text = re.sub("[\0-\x08\ud800-\udfff]", "\ufffd", result.text)
    return replace(result, text=text, title=well_formed(result.title))


def _by_content(
    data: bytes, suffix: str, max_unpacked_bytes: int, recognize: Recognize
) -> Conversion:
    if not data:
        raise Unreadable("empty (0 bytes); copy it again or remove it")
    if data.startswith(b"PK\x03\x04"):
        return _from_package(data, max_unpacked_bytes)
    if data.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in data[:1024]):
        from cagserver.documents.formats.pdf import convert_pdf

        return convert_pdf(data, recognize)
    if is_picture(data):
        from cagserver.documents.formats.pictures import convert_picture

        return convert_picture(data, recognize)
    if data.startswith(b"{\\rtf"):
        from cagserver.documents.formats.rtf import convert_rtf

        return convert_rtf(data)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        return _from_compound_file(data)
    if suffix in EXPORTS:
        suffix = _exported_as(data, suffix)
    if suffix in MAIL:
        from cagserver.documents.formats.mail import convert_mail

        nested = partial(convert, max_unpacked_bytes=max_unpacked_bytes, recognize=recognize)
        return convert_mail(data, nested)
    if suffix in HTML:
        from cagserver.documents.formats.web import convert_html

        return convert_html(decode(data), is_xml=suffix == ".xhtml")
    raise Unreadable(f"its content is not {suffix}; copy it again or correct its extension")


def _exported_as(data: bytes, suffix: str) -> str:
    """What wikis and web applications offer as a .doc or .xls file is often a web page."""
    opening = data[:20_000].replace(b"\0", b"").decode("ascii", "ignore")
    if _HEADERS.match(opening):
        return ".mhtml"
    if _OFFICE_XML.search(opening):
        raise Unreadable("an old Office format; save it as .docx or .xlsx")
    # A sign-in page that came in a workbook's place has no table.
    if _PAGE.search(opening) and (
        suffix != ".xls" or b"<table" in data.replace(b"\0", b"").lower()
    ):
        return ".html"
    raise Unreadable(f"its content is not {suffix}; save it as {suffix}x, or correct its extension")


def _from_package(data: bytes, max_unpacked_bytes: int) -> Conversion:
    from cagserver.documents.formats.package import Package, tag_of

    package = Package(data, max_unpacked_bytes)
    for main in package.related("", "/officeDocument").values():
        match tag_of(package.xml(main)):
            case "document":
                from cagserver.documents.formats.word import convert_word

                return convert_word(package, main)
            case "presentation":
                from cagserver.documents.formats.slides import convert_slides

                return convert_slides(package, main)
            case "workbook":
                from cagserver.documents.formats.sheets import convert_workbook

                return convert_workbook(package, main, data)
    if "META-INF/container.xml" in package.names:
        from cagserver.documents.formats.epub import convert_epub

        return convert_epub(package)
    if "META-INF/manifest.xml" in package.names:
        from cagserver.documents.formats.opendocument import convert_opendocument

        return convert_opendocument(package)
    raise Unreadable("a zip archive, not a document; unpack it")


def _from_compound_file(data: bytes) -> Conversion:
    def has_stream(name: str) -> bool:
        return f"{name}\0".encode("utf-16-le") in data

    if has_stream("EncryptedPackage"):
        raise Unreadable(ENCRYPTED)
    if has_stream("Workbook") and not has_stream("WordDocument"):
        from cagserver.documents.formats.sheets import convert_old_workbook

        return convert_old_workbook(data)
    raise Unreadable("an old Office format; save it as .docx, .pptx or .xlsx")
