"""What wikis and web applications offer as a Word or Excel file is often a web page."""

import re

from cagserver.documents.conversion import Conversion, Unreadable
from cagserver.documents.formats.encodings import decode
from cagserver.documents.formats.mail import Convert, convert_mail
from cagserver.documents.formats.web import convert_html

_HEADERS = re.compile(r"\s*(?:[\w-]+:.*\n(?:[ \t].*\n)*)*?(?:MIME-Version|Content-Type):", re.I)
_OFFICE_XML = re.compile(r"<(?:\w+:)?(?:Workbook|wordDocument|package)\s+xmlns")
_PAGE = re.compile(r"<(?:html|body|table|p|div|h1)[\s>]", re.I)


def convert_export(data: bytes, suffix: str, convert: Convert) -> Conversion:
    """For a .doc or .xls file that is in neither program's own format."""
    opening = data[:20_000].replace(b"\0", b"").decode("ascii", "ignore")
    if _HEADERS.match(opening):
        return convert_mail(data, convert)
    if _OFFICE_XML.search(opening):
        raise Unreadable("an old Office format; save it as .docx or .xlsx")
    # A sign-in page that came in a workbook's place has no table.
    if _PAGE.search(opening) and (
        suffix != ".xls" or b"<table" in data.replace(b"\0", b"").lower()
    ):
        return convert_html(decode(data))
    raise Unreadable(f"its content is not {suffix}; save it as {suffix}x, or correct its extension")
