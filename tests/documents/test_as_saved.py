"""Sheets, slides and mail as people save them: filtered, linked, ticked and forwarded."""

import base64
import io
import zipfile
from xml.sax.saxutils import quoteattr

import pptx
import pytest
import xlwt
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from cagserver.documents.formats.dispatch import convert
from documents import samples

FORM = "https://example.com/form"


def read(suffix, data):
    return convert(data.encode() if isinstance(data, str) else data, suffix, 10**7)


def edited(package, *changes):
    with zipfile.ZipFile(io.BytesIO(package)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for old, new in changes:
        members = {name: data.replace(old, new) for name, data in members.items()}
    return samples.zipped(members)


def filtered(book, sheet):
    sheet.write_row("A1", ["Team", "Remote"])
    sheet.merge_range("A2:A3", "Sales")
    sheet.write("B2", "SECRET")
    sheet.write("B3", "ü", book.add_format({"font_name": "Wingdings"}))
    sheet.set_row(1, options={"hidden": True})


def old_filtered():
    sheet = (book := xlwt.Workbook()).add_sheet("Rates")
    for y, x, text in ((0, 0, "Team"), (0, 1, "Remote"), (1, 1, "SECRET")):
        sheet.write(y, x, text)
    sheet.write_merge(1, 2, 0, 0, "Sales")
    sheet.write(2, 1, "P", xlwt.easyxf("font: name Wingdings 2"))
    sheet.row(1).hidden = True
    return samples.saved(book)


def open_filtered():
    def row(*cells, more=""):
        return f"<table:table-row {more}>{''.join(cells)}</table:table-row>"

    def cell(text, more=""):
        return f"<table:table-cell {more}><text:p>{text}</text:p></table:table-cell>"

    merged = cell("Sales", 'table:number-rows-spanned="2"')
    rows = row(cell("Team"), cell("Remote"))
    rows += row(merged, cell("SECRET"), more='table:visibility="filter"')
    rows += row("<table:covered-table-cell/>", cell("ü", 'table:style-name="W"'))
    style = '<style:style style:name="W"><style:text-properties style:font-name="Wingdings"/>'
    body = f"<table:table>{rows}</table:table>"
    return samples.open_document("spreadsheet", body, f"{style}</style:style>")


@pytest.mark.parametrize(
    ("suffix", "make"),
    [
        (".xlsx", lambda: samples.workbook(filtered)),
        (".xls", old_filtered),
        (".ods", open_filtered),
    ],
)
def test_a_filtered_sheet_keeps_its_merged_cells_and_ticks(suffix, make):
    assert read(suffix, make()).text.endswith("| Team | Remote |\n| --- | --- |\n| Sales | ✓ |")


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (46085, 31, "2026-03-04"),
        (46085, 57, "2026-03-04"),
        (0.75, 32, "18:00"),
        (1200, 44, "$1,200.00"),
        ("10\r\n12", 0, "10 12"),
        (FORM, 0, FORM),
    ],
)
def test_a_cell_reads_as_it_is_shown(value, code, shown):
    def fill(book, sheet):
        sheet.write("A1", value, book.add_format({"num_format": code}))

    assert f"| {shown} |" in read(".xlsx", samples.workbook(fill)).text


def test_a_cell_keeps_its_link():
    book = samples.workbook(lambda _, sheet: sheet.write_url("A1", FORM, string="Apply"))
    assert f"[Apply]({FORM})" in read(".xlsx", book).text


@pytest.mark.parametrize(
    ("formula", "shown"),
    [
        (f'HYPERLINK("{FORM}","Apply")', f"[Apply]({FORM})"),
        (f'hyperlink( "{FORM}" , B9)', f"[Apply]({FORM})"),
        (f'HYPERLINK("{FORM}/"&B9,"Apply")', "Apply"),
        ('HYPERLINK("#Rates!B9","Apply")', "Apply"),
    ],
)
def test_a_link_by_formula_keeps_an_address_that_it_spells(formula, shown):
    book = samples.workbook(lambda _, sheet: sheet.write_formula("A1", formula, None, "Apply"))
    assert f"| {shown} |" in read(".xlsx", book).text
    stored = quoteattr(f"of:={formula.replace(',', ';')}")
    cell = f"<table:table-cell table:formula={stored}><text:p>Apply</text:p></table:table-cell>"
    body = f"<table:table><table:table-row>{cell}</table:table-row></table:table>"
    assert f"| {shown} |" in read(".ods", samples.open_document("spreadsheet", body)).text


def test_a_link_that_was_filled_down_keeps_its_address():
    def fill(_, sheet):
        sheet.write_formula("A1", f'HYPERLINK("{FORM}",B1)', None, "Apply")
        sheet.write_formula("A2", "B2", None, "Renew")

    first = (b"<f>HYPER", b'<f t="shared" ref="A1:A2" si="0">HYPER')
    book = edited(samples.workbook(fill), first, (b"<f>B2</f>", b'<f t="shared" si="0"/>'))
    assert f"[Renew]({FORM})" in read(".xlsx", book).text


def test_a_strict_workbook_is_refused_by_name():
    usual = b"schemas.openxmlformats.org/spreadsheetml/2006/main"
    book = edited(samples.workbook(), (usual, b"purl.oclc.org/ooxml/spreadsheetml/main"))
    assert "Strict Open XML" in read(".xlsx", book).reason


def test_an_open_sheet_keeps_its_text_boxes():
    box = "<draw:frame><draw:text-box><text:p>Net prices</text:p></draw:text-box></draw:frame>"
    body = f"<table:table><table:shapes>{box}</table:shapes></table:table>"
    assert "Net prices" in read(".ods", samples.open_document("spreadsheet", body)).text


def test_a_style_inherits_being_hidden():
    styles = (
        '<style:style style:name="H"><style:text-properties text:display="none"/></style:style>'
        '<style:style style:name="P1" style:parent-style-name="H"/>'
    )
    body = '<text:p text:style-name="P1">SECRET</text:p><text:p>Fees</text:p>'
    assert read(".odt", samples.open_document("text", body, styles)).text == "Fees"


def test_a_slide_keeps_its_links_and_signs():
    deck = pptx.Presentation()
    paragraph = deck.slides.add_slide(deck.slide_layouts[5]).shapes.title.text_frame.paragraphs[0]
    for text in ("Ap", "ply", " for 5 \uf06dg"):
        run = paragraph.add_run()
        run.text, look = text, run.font._element
        look.append(look.makeelement(look.tag.replace("rPr", "sym"), typeface="Symbol"))
        run.hyperlink.address = None if "5" in text else FORM
    assert read(".pptx", samples.saved(deck)).text == f"## [Apply]({FORM}) for 5 µg"


def test_a_chart_keeps_its_years_and_hides_what_is_filtered():
    deck, sales = pptx.Presentation(), CategoryChartData()
    for year in ("2025", "2026"):
        sales.add_category(year).add_sub_category("Q1")
    sales.add_series("Units", (417, 952))
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, 0, 0, 9, 9, sales)
    hidden = b"<c:extLst><c:ser><c:tx><c:v>SECRET</c:v></c:tx></c:ser></c:extLst></c:barChart>"
    text = read(".pptx", edited(samples.saved(deck), (b"</c:barChart>", hidden))).text
    assert text.endswith("| 2025 | Q1 | 417 |\n| 2026 | Q1 | 952 |")


def test_a_waterfall_chart_is_named():
    usual = b"schemas.openxmlformats.org/drawingml/2006/chart"
    deck = edited(samples.slides(), (usual, b"schemas.microsoft.com/office/drawing/2014/chartex"))
    assert "slide 4" in read(".pptx", deck).reason


@pytest.mark.parametrize(
    "header",
    ["To: a@", "From: .Bob <b@example.com>", "Cc: Help [IT] <it@x>", "Date: 4 Mar 2026 3:00 PM"],
)
def test_a_header_stays_as_it_is_written(header):
    result = read(".eml", f"{header}\nContent-Type: text/plain; name*\n\nHello")
    assert result.text.startswith(f"{header}\n\n") and result.text.endswith("Hello")


@pytest.mark.parametrize(
    "name",
    ['filename="=?utf-8?q?Caf=C3=A9.txt?="', "filename*0*=utf-8''Caf%C3%A9;\n filename*1=.txt"],
)
def test_an_attachment_keeps_its_name(name):
    mail = f"Content-Disposition: attachment; {name}\nContent-Transfer-Encoding: base64 \n\nSGk="
    assert read(".eml", mail).text == "## Attachment: Café.txt\n\nHi"


def test_a_forwarded_mail_may_be_encoded():
    headers = b"Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n"
    result = read(".eml", headers + base64.encodebytes(samples.mail()))
    assert (result.text, result.reason) == (read(".eml", samples.mail()).text, None)


def test_a_damaged_mail_says_so():
    assert "end is missing" in read(".eml", samples.mail(a_txt=b"1200" * 99)[:-99]).reason
    assert "broken header" in read(".eml", b"Subject: Long\nline\n" + samples.mail()).reason


def test_signs_in_a_page_that_office_wrote():
    page = "<style>.font5 {font-family:Wingdings, serif}</style><p><font class=font5>û</font> 5 "
    page += "<span style='font-family:\"Symbol\"'>m<span style='font:7pt Arial'>g</span></span>"
    assert read(".html", page).text == "✗ 5 µg"


def test_a_link_definition_that_is_a_comment_is_left_out():
    kept = "[top]: #top\n\n```\n[//]: # (code)\n```\n"
    assert read(".md", f"[//]: # (SECRET)\n[comment]: <> (SECRET)\n{kept}").text.lstrip() == kept
