"""PDF. xberg finds headings and tables, and PDFium checks each page against its own reading."""

import re
import unicodedata
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pypdfium2

from cagserver.knowledge.reading.conversion import Conversion, Unreadable, listed
from cagserver.knowledge.reading.formats import native

_DRAWN_OBJECTS = 200  # more shapes than a page without text has, unless they are letters


def convert_pdf(data: bytes) -> Conversion:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower() or "security" in str(error).lower():
            raise Unreadable("encrypted; save a copy without the password") from error
        raise
    extracted = native.extract(data, ".pdf")
    structured = {page.page_number: native.tidy(page.content) for page in extracted.pages or ()}
    scans = set(extracted.metadata.format.pdf.scanned_pages or ())
    pages, unread, garbled = [], [], []
    with closing(document):
        for number, page in enumerate(document, 1):
            with closing(page):
                text = _better(structured.get(number, ""), _plain_text(page))
                # A scan may bear a stamp or a page number as real text, or a full layer from OCR.
                if (number in scans and len(text) < 200) or (not text and _has_ink(page)):
                    unread.append(number)
            if len(re.findall(r"[\0-\x08\ue000-\uf8ff\ufffd]", text)) > len(text) / 4:
                garbled.append(number)
                text = ""
            pages.append(text)
    fields = [f"{field.name}: {field.value}" for field in extracted.form_fields if field.value]
    if pages:
        pages[-1] += "\n\n" + "\n".join(line for line in fields if line not in pages[-1])
    if unread and len(unread) == len(pages):
        raise Unreadable("a scan without text; run OCR on it, for example with ocrmypdf")
    losses = []
    if unread:
        losses.append(f"a scan without text on {listed('page', unread)}; run OCR on the file")
    if garbled:
        losses.append(f"the fonts on {listed('page', garbled)} map to no text; run OCR on the file")
    if files := [name for name in _attachments(data)]:
        losses.append(f"{listed('attachment', files)} not read")
    return Conversion.of_pages(pages, losses)


def _attachments(data: bytes) -> list[str]:
    with closing(pypdfium2.PdfDocument(data)) as document:
        return [document.get_attachment(i).get_name() for i in range(document.count_attachments())]


def _plain_text(page: pypdfium2.PdfPage) -> str:
    text: str = page.get_textpage().get_text_bounded()
    return re.sub("[\x02\ufffe]", "", text).replace("\r\n", "\n").strip()  # hyphens at line ends


def _has_ink(page: pypdfium2.PdfPage) -> bool:
    kinds = [item.type for item in page.get_objects()]
    return pypdfium2.raw.FPDF_PAGEOBJ_IMAGE in kinds or len(kinds) > _DRAWN_OBJECTS


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text))


def _better(markdown: str, plain: str) -> str:
    """The Markdown, unless it loses or multiplies text, or interleaves columns of prose."""
    ours = _words(re.sub(r"\]\([^)\s]*\)", "]", markdown))
    theirs = _words(plain)
    letters, expected = Counter("".join(ours)), Counter("".join(theirs))
    if not theirs:
        return markdown
    if expected - letters or letters.total() > 1.1 * expected.total():
        return plain
    # A table's cells may be drawn in any order, so order counts only outside tables.
    prose = _words(re.sub(r"^\|.*|\]\([^)\s]*\)", " ", markdown, flags=re.M))
    jumps = Counter(pairwise(prose)) - Counter(pairwise(theirs))
    has_table = "\n| ---" in markdown
    return plain if jumps.total() > 1 and not has_table else markdown
