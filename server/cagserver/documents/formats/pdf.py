"""PDF. xberg finds headings and tables, and PDFium checks each page against its own reading."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

import pypdfium2
from pypdfium2 import raw

from cagserver.documents.conversion import (
    ENCRYPTED,
    Conversion,
    Unreadable,
    listed,
    pictures_on,
)
from cagserver.documents.formats import native

_STAMP_LENGTH = 200  # a scan with less text has a stamp or a page number, not a layer from OCR
_DRAWN_OBJECTS = 200  # more shapes than a page without text has, unless they are letters


def convert_pdf(data: bytes) -> Conversion:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower() or "security" in str(error).lower():
            raise Unreadable(ENCRYPTED) from error
        raise
    with closing(document):
        return _convert(document, native.extract(data, ".pdf"))


def _convert(document: pypdfium2.PdfDocument, extracted: Any) -> Conversion:
    structured = {page.page_number: native.tidy(page.content) for page in extracted.pages or ()}
    scans = set(extracted.metadata.format.pdf.scanned_pages or ())
    pages, unread, garbled, pictured, typed_over = [], [], [], [], []
    for number, page in enumerate(document, 1):
        with closing(page):
            text = _better(structured.get(number, ""), _plain_text(page))
            kinds = Counter(item.type for item in page.get_objects())
            has_ink = raw.FPDF_PAGEOBJ_IMAGE in kinds or kinds.total() > _DRAWN_OBJECTS
            if (number in scans and len(text) < _STAMP_LENGTH) or (has_ink and not text):
                unread.append(number)
            elif raw.FPDF_PAGEOBJ_IMAGE in kinds and number not in scans:
                pictured.append(number)
            if raw.FPDF_ANNOT_FREETEXT in set(_annotation_kinds(page)):
                typed_over.append(number)
        if len(re.findall(r"[\0-\x08\ue000-\uf8ff\ufffd]", text)) > len(text) / 4:
            garbled.append(number)
            text = ""
        pages.append(text)
    stamps = {re.sub(r"[\W\d]", "", text) for text in pages} - {""}
    if len(unread) == len(pages) and len(stamps) <= 1:
        raise Unreadable("a scan without text; run OCR on it, for example with ocrmypdf")
    fields = [f"{field.name}: {field.value}" for field in extracted.form_fields if field.value]
    pages[-1] += "\n\n" + "\n".join(line for line in fields if line not in pages[-1])
    files = [document.get_attachment(i).get_name() for i in range(document.count_attachments())]
    losses = [
        (unread, f"a scan without text on {listed('page', unread)}; run OCR on the file"),
        (garbled, f"the fonts on {listed('page', garbled)} map to no text; run OCR on the file"),
        (files, f"{listed('attachment', files)} not read"),
        (typed_over, f"the notes typed onto {listed('page', typed_over)} are not read"),
        (pictured, pictures_on("page", pictured)),
    ]
    return Conversion.of_pages(pages, (message for lost, message in losses if lost))


def _plain_text(page: pypdfium2.PdfPage) -> str:
    text: str = page.get_textpage().get_text_bounded()
    return re.sub("[\x02\ufffe]", "", text).replace("\r\n", "\n").strip()  # hyphens at line ends


def _annotation_kinds(page: pypdfium2.PdfPage) -> Iterator[int]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        yield raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text))


def _better(markdown: str, plain: str) -> str:
    """The Markdown, unless it loses or multiplies text, or interleaves columns of prose."""
    without_links = re.sub(r"\]\([^)\s]*\)", "]", markdown)
    found, expected = native.letters(without_links), native.letters(plain)
    if not expected:
        return markdown
    if expected - found or found.total() > 1.1 * expected.total():
        return plain
    if "\n| ---" in markdown:  # cells may be drawn in any order, so order proves nothing
        return markdown
    jumps = Counter(pairwise(_words(without_links))) - Counter(pairwise(_words(plain)))
    return plain if jumps.total() > 1 else markdown
