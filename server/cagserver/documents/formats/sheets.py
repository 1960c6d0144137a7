"""Excel workbooks as they are displayed. xberg gives raw values, and hidden cells with them."""

import datetime
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import openpyxl
import xlrd
from openpyxl.cell.rich_text import CellRichText
from openpyxl.utils.datetime import to_excel

from cagserver.documents.conversion import PICTURES, Conversion, Unreadable, listed
from cagserver.documents.formats.drawings import body_text, unseen
from cagserver.documents.formats.markdown import (
    first_shown,
    formula_address,
    linked,
    sparse_table,
    struck,
)
from cagserver.documents.formats.number_format import displayed
from cagserver.documents.formats.package import Element, Package, attribute, remove, tag_of
from cagserver.documents.formats.raised import LOWER, RAISE, levelled, shift_by, shifted
from cagserver.documents.formats.symbol_fonts import in_font
from cagserver.documents.formats.titles import real_title

Place = tuple[int, int]
Cells = dict[Place, str]

# Excel shows these two built-in formats by the viewer's region, so the file fixes no order.
_REGIONAL = {14: "yyyy-mm-dd", 22: "yyyy-mm-dd hh:mm"}
# The libraries lack Asia's built-in dates and times, and misspell the last two.
_BUILT_IN = {
    **dict.fromkeys((*range(27, 37), *range(50, 59), *range(71, 82)), "[<1]hh:mm;yyyy-mm-dd"),
    44: "$#,##0.00;$(#,##0.00)",
    47: "mm:ss.0",
}
_CONTROL = re.compile("_x00[01][0-9A-F]_")  # such as the carriage return in pasted text
_DAYS_FROM_1900_TO_1904 = 1462
_TIMES = (datetime.date, datetime.time, datetime.timedelta)


def convert_workbook(package: Package, main: str, data: bytes) -> Conversion:
    if "purl.oclc.org" in package.xml(main).tag:  # in which openpyxl finds no sheets
        raise Unreadable('a Strict Open XML workbook; save it as "Excel Workbook"')
    book = openpyxl.load_workbook(
        io.BytesIO(data), data_only=True, keep_links=False, rich_text=True
    )
    sheet_parts = package.related(main)
    parts = {
        sheet.get("name"): sheet_parts.get(attribute(sheet, "id"), "")
        for sheet in package.xml(main).iter("{*}sheet")
    }
    # Libraries cannot calculate. They save nothing or 0, and ask the program to do it on opening.
    asks = package.xml(main).find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    placeholders = ("", "0") if asks else ("",)
    blocks, uncalculated, losses = [], [], []
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        cells, part = {}, parts[sheet.title]
        formulas, addresses = _formulas(package, part, placeholders)
        for place, cell in _visible_cells(sheet):
            if formulas and cell.coordinate in formulas:
                cells[place] = formulas[cell.coordinate]
                uncalculated.append(f"{sheet.title}!{cell.coordinate}")
            elif cell.value is not None:
                text = _CONTROL.sub(" ", _cell_text(cell))
                address = addresses.get(cell.coordinate) if addresses else None
                cells[place] = linked(text, cell.hyperlink.target if cell.hyperlink else address)
        drawings = list(_drawings(package, part))
        blocks.append(_section(sheet.title, cells, *(body_text(each, "\n") for each in drawings)))
        losses += [PICTURES for each in drawings if each.find(".//{*}blip") is not None]
    if uncalculated:
        cause = f"no saved result for the formula in {listed('cell', uncalculated)}"
        losses.append(f"{cause}; open the workbook and save it")
    # Its headings are the names of sheets, which make no title.
    return replace(Conversion.of(blocks, losses), title=real_title(package.title()))


def _section(name: str, cells: Cells, *boxes: str) -> str:
    text = "\n\n".join(filter(None, [sparse_table(cells), *boxes]))
    return text and f"## {name}\n\n{text}"


def _drawings(package: Package, part: str) -> Iterator[Element]:
    for drawing in map(package.xml, package.related(part, "/drawing").values()):
        remove(drawing, unseen(drawing))
        yield drawing


def _formulas(
    package: Package, part: str, placeholders: tuple[str, ...]
) -> tuple[dict[str, str], dict[str, str]]:
    """By cell: those with no saved result, and the addresses of those that are links."""
    uncalculated, addresses, shared = {}, {}, dict[str, str]()
    for cell in package.stream(part, "{*}c"):
        if len(cell) and tag_of(cell[0]) == "f":
            formula = cell[0].text or ""
            if cell.get("t") != "str" and (cell.findtext("{*}v") or "") in placeholders:
                uncalculated[cell.get("r")] = f"={formula}"
            # A formula that was filled down is spelt only in its first cell.
            spelt = shared.setdefault(group, formula) if (group := cell[0].get("si")) else formula
            if address := formula_address(spelt):
                addresses[cell.get("r")] = address
    return uncalculated, addresses


def _moved(
    merged: Iterable[tuple[range, range]], rows: set[int], columns: set[int]
) -> dict[Place, Place]:
    """Where each merged cell shows, since a filter may hide the row that holds its value."""
    return {
        (down.start, across.start): place
        for down, across in merged
        for place in product(first_shown(down, rows), first_shown(across, columns))
    }


def _visible_cells(sheet: Any) -> Iterator[tuple[Place, Any]]:
    rows = {number for number, row in sheet.row_dimensions.items() if row.hidden}
    columns = {
        number
        for span in sheet.column_dimensions.values()
        if span.hidden
        for number in range(span.min, span.max + 1)
    }
    bounds = (each.bounds for each in sheet.merged_cells.ranges)
    spans = ((range(top, y + 1), range(left, x + 1)) for left, top, x, y in bounds)
    moved = _moved(spans, rows, columns)
    # The public iterators create every cell up to the last, which may be 17 billion cells away.
    for place, cell in sheet._cells.items():
        y, x = moved.get(place, place)
        if y not in rows and x not in columns:
            yield (y, x), cell


def _cell_text(cell: Any) -> str:
    if isinstance(cell.value, CellRichText):
        return levelled("".join(_run_text(run, cell.font) for run in cell.value))
    value = to_excel(cell.value) if isinstance(cell.value, _TIMES) else cell.value
    built_in = cell._style.numFmtId if cell.has_style else 0
    code = _REGIONAL.get(built_in) or _BUILT_IN.get(built_in, cell.number_format)
    return _run_text(displayed(value, code), cell.font)


def _run_text(run: Any, cell_font: Any) -> str:
    if isinstance(run, str):
        return struck(in_font(run, cell_font.name), cell_font.strike)
    text = in_font(run.text, run.font.rFont)
    return struck(shifted(text, shift_by(run.font.vertAlign or "")), run.font.strike)


def convert_old_workbook(data: bytes) -> Conversion:
    book = xlrd.open_workbook(file_contents=data, formatting_info=True, ragged_rows=True)
    shown = (sheet for sheet in book.sheets() if not sheet.visibility)
    # xlrd skips pictures, but the file holds each as a whole PNG or JPEG.
    has_pictures = b"\x89PNG\r\n" in data or b"JFIF\0" in data
    return Conversion.of(
        (_section(sheet.name, dict(_old_cells(book, sheet))) for sheet in shown),
        [PICTURES if has_pictures else None],
    )


def _old_cells(book: Any, sheet: Any) -> Iterator[tuple[Place, str]]:
    rows = {y for y, row in sheet.rowinfo_map.items() if row.hidden}
    columns = {x for x, column in sheet.colinfo_map.items() if column.hidden}
    spans = ((range(*each[:2]), range(*each[2:])) for each in sheet.merged_cells)
    moved = _moved(spans, rows, columns)
    for y in range(sheet.nrows):
        for x, cell in enumerate(sheet.row(y)):
            place = moved.get((y, x), (y, x))
            if place[0] in rows or place[1] in columns or cell.value == "":
                continue
            value, style = cell.value, book.xf_list[cell.xf_index]
            font = book.font_list[style.font_index]
            is_struck, face = font.struck_out, font.name
            if cell.ctype == xlrd.XL_CELL_BOOLEAN:
                value = bool(value)
            elif cell.ctype == xlrd.XL_CELL_ERROR:
                value = xlrd.error_text_from_code[value]
            elif cell.ctype == xlrd.XL_CELL_DATE and book.datemode and value >= 1:
                value += _DAYS_FROM_1900_TO_1904
            elif runs := sheet.rich_text_runlist_map.get((y, x)):
                value, is_struck, face = _old_rich_text(book, value, runs, font), False, ""
            key = style.format_key
            code = _REGIONAL.get(key) or book.format_map[key].format_str or _BUILT_IN.get(key, "")
            text = struck(in_font(displayed(value, code), face), is_struck)
            link = sheet.hyperlink_map.get((y, x))
            yield place, linked(text, link.url_or_path) if link and link.type == "url" else text


def _old_rich_text(book: Any, text: str, runs: list[tuple[int, int]], font: Any) -> str:
    """Each run is where it starts, and its font. `font` is for what precedes the first."""
    pieces = [struck(in_font(text[: runs[0][0]], font.name), font.struck_out)]
    for (start, number), (end, _) in pairwise([*runs, (len(text), 0)]):
        font = book.font_list[number]
        shift = {1: RAISE, 2: LOWER}.get(font.escapement, "")
        pieces.append(struck(shifted(in_font(text[start:end], font.name), shift), font.struck_out))
    return levelled("".join(pieces))
