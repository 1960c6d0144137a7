"""What lies over a PDF's page: the values of a form, typed notes and links."""

from collections.abc import Callable, Iterator
from ctypes import POINTER, c_ushort, cast, create_string_buffer
from functools import partial
from typing import Any

import pypdfium2
from pypdfium2 import raw

from cagserver.documents.formats.pdf.drawings import upright
from cagserver.documents.layout.page import Word

_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD = 1 << 13  # among a text field's flags


def add_annotations(page: pypdfium2.PdfPage, words: list[Word], turn: int, size: float) -> None:
    """A value stands where its field is, and so beside its label. `size` is that of the text."""
    printed = list(words)
    for annotation in _annotations(page):
        raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF())
        left, top, right, bottom = upright((box.left, box.bottom, box.right, box.top), turn)
        under = [
            word
            for word in printed
            if left < (word.left + word.right) / 2 < right and top < word.baseline - 2 < bottom
        ]
        shown = "".join(word.text for word in under)
        if address := _address(page, annotation):
            is_shown = len(shown) > 7 and shown.strip(".,()<>") in address
            if under and not is_shown and address.partition(":")[2].strip("/") not in shown:
                # A link that wraps has a rectangle on each line.
                for word in printed[max(under[0].order - 1, 0) :][:2]:
                    word.link = "" if word.link == address else word.link
                under[-1].link = address
        elif (value := " ".join(_value(page, annotation).split())) and value != shown:
            baseline = min(top + 1.2 * size, (top + bottom) / 2 + 0.35 * size)
            end = min(right, left + 0.5 * size * len(value))
            order = _order_at(printed, left, baseline)
            words.append(Word(value, left, end, baseline, size, order, turn=turn))


def _order_at(words: list[Word], x: float, y: float) -> int:
    """As if it had been drawn with the nearest word."""
    nearest = min(words, key=lambda w: abs(w.right - x) + 20 * abs(w.baseline - y), default=None)
    return nearest.order if nearest else 0


def _annotations(page: pypdfium2.PdfPage) -> Iterator[Any]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        if not raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
            yield annotation
        raw.FPDFPage_CloseAnnot(annotation)


def _address(page: pypdfium2.PdfPage, annotation: Any) -> str:
    link = raw.FPDFAnnot_GetLink(annotation)
    if not (link and (action := raw.FPDFLink_GetAction(link))):
        return ""
    buffer = create_string_buffer(2048)
    raw.FPDFAction_GetURIPath(page.pdf, action, buffer, len(buffer))
    address = "".join(buffer.value.decode(errors="replace").split())
    return address if address.startswith(("http:", "https:", "mailto:")) else ""


def _value(page: pypdfium2.PdfPage, annotation: Any) -> str:
    kind, form = raw.FPDFAnnot_GetSubtype(annotation), page.formenv
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(partial(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
    if kind != raw.FPDF_ANNOT_WIDGET or not form:
        return ""
    field = raw.FPDFAnnot_GetFormFieldType(form, annotation)
    if field in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return "☒" if raw.FPDFAnnot_IsChecked(form, annotation) else "☐"
    if raw.FPDFAnnot_GetFormFieldFlags(form, annotation) & _PASSWORD:
        return ""
    if field in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, annotation))
        chosen = [n for n in options if raw.FPDFAnnot_IsOptionSelected(form, annotation, n)]
        labels = (partial(raw.FPDFAnnot_GetOptionLabel, form, annotation, n) for n in chosen)
        if chosen:
            return ", ".join(map(_string, labels))
    return _string(partial(raw.FPDFAnnot_GetFormFieldValue, form, annotation))


def _string(read: Callable[[Any, int], int]) -> str:
    buffer = create_string_buffer(read(None, 0))
    read(cast(buffer, POINTER(c_ushort)), len(buffer))
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
