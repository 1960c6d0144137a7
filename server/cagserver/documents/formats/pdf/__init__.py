"""PDF. PDFium gives each character's place, and `layout` finds the text in them."""

import re
from contextlib import closing
from dataclasses import replace
from functools import partial

import pypdfium2

from cagserver.documents.conversion import (
    ENCRYPTED,
    Conversion,
    Unreadable,
    listed,
    pictures_on,
    reason_of,
)
from cagserver.documents.formats.pdf.pages import picture_of, read_page
from cagserver.documents.formats.titles import real_title
from cagserver.documents.layout.document import to_markdown
from cagserver.documents.layout.page import Page
from cagserver.documents.ocr.scans import Recognize, Scan, notes_on


def convert_pdf(data: bytes, recognize: Recognize) -> Conversion:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower() or "security" in str(error).lower():
            raise Unreadable(ENCRYPTED) from error
        raise
    with closing(document):
        if document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            raise Unreadable("an XFA form, which only Adobe Reader shows; print it to a new PDF")
        document.init_forms()
        return _convert(document, recognize)


def _convert(document: pypdfium2.PdfDocument, recognize: Recognize) -> Conversion:
    pages, pictured, garbled = [], [], []
    scans: dict[int, Scan] = {}
    for number, page in enumerate(document, 1):
        with closing(page):
            read = read_page(page)
            pages.append(read.printed)
            if read.needs_ocr:
                scans[number] = scan = recognize(partial(picture_of, page), False)
                if _adds_to(scan.page, read.printed):
                    pages[-1] = _with_exact_words(scan.page, read.printed)
                elif scan.outcome in ("read", "empty"):
                    del scans[number]
        if number not in scans and read.is_garbled:
            garbled.append(number)
        elif number not in scans and read.has_pictures:
            pictured.append(number)
    is_only_a_stamp = len(scans) == len(pages) and _holds_only_a_stamp(pages, scans)
    for number, scan in list(scans.items()):
        # What OCR could not read may be the page's own text, over a picture.
        if scan.outcome == "illegible" and pages[number - 1].words and not is_only_a_stamp:
            del scans[number]
            pictured.append(number)
    files = [document.get_attachment(i).get_name() for i in range(document.count_attachments())]
    losses = [
        *notes_on(scans),
        f"the fonts on {listed('page', garbled)} map to no text" if garbled else None,
        f"{listed('attachment', files)} not read" if files else None,
        pictures_on("page", sorted(pictured)),
    ]
    result, reason = to_markdown(pages), reason_of(losses)
    if is_only_a_stamp or (scans and not result.text):
        raise Unreadable(reason)
    return replace(
        result,
        reason=reason,
        title=_title(document),
        anchors=[(start, f"page={n}") for n, start in enumerate(result.page_starts, 1)],
    )


def _letters(page: Page) -> int:
    return sum(len(word.text) for word in page.words)


def _adds_to(scanned: Page, printed: Page) -> bool:
    """OCR also finds the page's own text, which is better taken as it is."""
    return _letters(scanned) > 1.2 * _letters(printed) + 3


def _with_exact_words(scanned: Page, printed: Page) -> Page:
    """What the page holds as text and OCR missed, as in a script that it lacks, is put below."""
    seen = "".join(word.text for word in scanned.words)
    if all(word.text in seen for word in printed.words):
        return scanned
    drop = scanned.bottom - printed.top
    moved = [replace(word, baseline=word.baseline + drop) for word in printed.words]
    return replace(scanned, words=[*scanned.words, *moved])


def _holds_only_a_stamp(pages: list[Page], scans: dict[int, Scan]) -> bool:
    """Such as "Scanned with a phone" on each page, which is no document to serve."""
    if any(scan.page.words for scan in scans.values()):
        return False
    stamps = {re.sub(r"[\W\d]", "", "".join(word.text for word in page.words)) for page in pages}
    return len(stamps - {""}) <= (len(pages) > 1)


def _title(document: pypdfium2.PdfDocument) -> str:
    try:
        return real_title(document.get_metadata_value("Title").replace("\0", " "))
    except UnicodeDecodeError:
        return ""
