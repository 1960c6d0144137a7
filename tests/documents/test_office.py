"""Raised text, titles and web exports, in the formats that office programs write."""

from email.message import EmailMessage

import docx
import pptx
import pytest
import xlwt
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from cagserver.documents.formats.dispatch import convert
from documents import samples

# Each run is its text, and 1 if it is raised or -1 if lowered. Editors split runs at will.
RUNS = [("$250", 0), ("1", 1), ("2", 1), (" for 10", 0), ("6", 1), (" of H", 0), ("2", -1)]
RUNS += [("O on 40 m", 0), ("2", 1), (" by the 1", 0), ("st", 1), (".", 0)]
LINE = "$250 [12] for 10^6 of H2O on 40 m² by the 1st."


def marked(plain, raised, lowered):
    return "".join((plain, raised, lowered)[shift] % text for text, shift in RUNS)


PAGE = marked("%s", "<sup>%s</sup>", "<sub>%s</sub>")


def word(title=""):
    document = docx.Document()
    document.core_properties.title = title
    document.add_heading("Travel", 1)
    style = document.styles.add_style("Mark", 2)
    style.font.superscript = True
    paragraph = document.add_paragraph()
    for text, shift in RUNS:
        run = paragraph.add_run(text, style if text == "6" else None)
        if shift and text != "6":
            setattr(run.font, "superscript" if shift > 0 else "subscript", True)
    return samples.saved(document)


def slides():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text = "Travel"
    paragraph = slide.placeholders[1].text_frame.paragraphs[0]
    properties = paragraph._p.get_or_add_pPr()
    tag = properties.tag.replace("pPr", "buAutoNum")
    properties.append(properties.makeelement(tag, type="alphaLcParenBoth", startAt="2"))
    for text, shift in RUNS:
        run = paragraph.add_run()
        run.text = text
        run.font._element.set("baseline", str(30000 * shift))
    return samples.saved(deck)


def workbook(book, sheet):
    book.set_properties({"title": "Travel"})
    looks = {shift: book.add_format({"font_script": shift % 3}) for shift in (0, 1, -1)}
    sheet.write_rich_string("A1", *(each for text, shift in RUNS for each in (looks[shift], text)))


def old_workbook():
    book = xlwt.Workbook()
    fonts = [xlwt.easyfont(f"escapement {name}") for name in ("none", "superscript", "subscript")]
    book.add_sheet("Rates").write_rich_text(0, 0, [(text, fonts[shift]) for text, shift in RUNS])
    return samples.saved(book)


def open_text():
    spans = (f'<text:span text:style-name="{name}">%s</text:span>' for name in ("Up", "Down"))
    styles = "".join(
        f'<style:style style:name="{name}"><style:text-properties style:text-position="{height}"/>'
        "</style:style>"
        for name, height in (("Up", "33% 58%"), ("Down", "sub 58%"))
    )
    body = f"<text:h>Travel</text:h><text:p>{marked('%s', *spans)}</text:p>"
    return samples.open_document("text", body, styles)


def web_archive():
    message = EmailMessage()
    message["Subject"], message["From"] = "SECRET export", "<Saved by Blink>"
    page = f"<title>Travel | Wiki</title><link rel=stylesheet href=cid:a><h1 id=t>Travel</h1>{PAGE}"
    page += "<p class=gone>SECRET<nav><a href=/>SECRET</a></nav>"
    message.set_content(page, "html", headers=["Content-Location: https://wiki.example/travel"])
    message.add_related(".gone{display:none}", "css", headers=["Content-Location: cid:a"])
    message.add_related(b"SECRET", "font", "woff2", headers=["Content-Location: a.woff2"])
    return message.as_bytes()


def read(name, data):
    return convert(data.encode() if isinstance(data, str) else data, name[name.index(".") :], 10**7)


RTF = r"{\rtf1\uc0{\info{\title Travel}}%s\par}"
FILES = {
    "a.docx": word,
    "renamed.doc": word,
    "a.pptx": slides,
    "a.xlsx": lambda: samples.workbook(workbook),
    "a.xls": old_workbook,
    "a.odt": open_text,
    "groups.rtf": lambda: RTF % marked("%s", r"{\super %s}", r"{\sub %s}"),
    "switches.rtf": lambda: RTF % marked(r"\plain %s", r"\up8 %s", r"\dn8 %s"),
    "a.md": lambda: f"# Travel\n{PAGE}",
    "a.eml": lambda: f"Subject: Travel\nContent-Type: text/html\n\n{PAGE}",
    "a.mhtml": web_archive,
    "archive.doc": web_archive,
    "archive.xls": web_archive,
    "page.doc": lambda: f"<html><title>Travel</title>{PAGE}".encode("utf-16"),
    "page.xls": lambda: f"<title>Travel</title><table><tr><td>Rome<td>{PAGE}</table>",
}


@pytest.mark.parametrize("name", FILES)
def test_raised_text_and_the_title_read_the_same_in_every_format(name):
    result = read(name, FILES[name]())
    assert LINE in result.text
    assert "SECRET" not in result.text
    assert (result.title, result.reason) == ("" if name == "a.xls" else "Travel", None)


def test_a_web_archive_keeps_its_address_and_anchors():
    result = read("a.doc", web_archive())
    assert (result.url, list(result.anchors)) == ("https://wiki.example/travel", [(0, "t")])


@pytest.mark.parametrize(
    ("stated", "title"),
    [
        ("Travel policy 2026", "Travel policy 2026"),
        ("Office", "Office"),
        *((junk, "Travel") for junk in ("Document1", "Microsoft Word - a.doc", "policy_v2.docx")),
    ],
)
def test_a_placeholder_is_no_title(stated, title):
    assert read("a.docx", word(stated)).title == title


def test_a_slides_list_keeps_its_letters():
    assert "(b) $250" in read("a.pptx", slides()).text


def test_a_group_in_rtf_splits_no_number():
    assert read("a.rtf", RTF % r"${\fs20 2}50{\pict\bin2 }{} a night").text == "$250 a night"


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.doc", b"\xd0\xcf\x11\xe0" + bytes(600), "an old Office format"),
        ("a.xls", '<Workbook xmlns="urn:x"><Table><Row><Cell>1</Cell></Row>', "an old Office"),
        ("a.xls", "<html><p>Sign in", "its content is not .xls"),
    ],
)
def test_what_is_no_web_export_is_refused(name, data, reason):
    assert read(name, data).reason.startswith(reason)


def run(text, look=""):
    return f"<w:r><w:rPr>{look}</w:rPr><w:t>{text}</w:t></w:r>"


def word_of(paragraph):
    """It stands in the header and in the body, which are read in different ways."""
    document = docx.Document()
    for name, kind, switch in (("Old", 2, "strike"), ("Void", 1, "strike"), ("Hint", 2, "hidden")):
        setattr(document.styles.add_style(name, kind).font, switch, True)
    document.styles.add_style("Aside", 2).base_style = document.styles["Hint"]
    for part in (document.element.body, document.sections[0].header._element):
        part.insert(0, parse_xml(f"<w:p {nsdecls('w')}>{paragraph}</w:p>"))
    return samples.saved(document)


BOX = '<w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox>%s</w:checkBox></w:ffData>'
BOX = f'<w:r>{BOX}</w:fldChar></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'
SHOWN = {
    **{
        f"{run(10)}<w:r><w:{mark}/></w:r>{run(12)}": "10 12"
        for mark in ("ptab", "cr", "br", 'br w:type="page"')
    },
    f'<w:r><w:br w:type="page"/></w:r>{run("Fees")}': "Fees",
    f"{run(10)}<w:r><w:noBreakHyphen/></w:r>{run(12)}": "10‑12",
    run(5) + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("g"): "5µg",
    f'<w:r><w:sym w:font="Symbol" w:char="F0A3"/></w:r>{run(5)}': "≤5",
    '<w:r><w:sym w:font="Wingdings" w:char="F0FB"/></w:r>': "✗",
    BOX.replace("checkBox", "ddList")
    % '<w:result w:val="1"/><w:listEntry w:val="No"/><w:listEntry w:val="Yes"/>': "Yes",
    BOX % '<w:default w:val="0"/><w:checked/>' + run("Yes"): "☒Yes",
    BOX % '<w:default w:val="1"/><w:checked w:val="0"/>' + run("Yes"): "☐Yes",
    **{
        run(60, look) + run(40): "~~60~~40"
        for look in ("<w:strike/>", "<w:dstrike/>", '<w:rStyle w:val="Old"/>')
    },
    '<w:pPr><w:pStyle w:val="Void"/></w:pPr><w:r><w:t>60</w:t></w:r>'
    + run(40, '<w:strike w:val="0"/>'): "~~60~~40",
    run("SECRET", '<w:rStyle w:val="Aside"/>') + run("Fees"): "Fees",
}


@pytest.mark.parametrize(("paragraph", "shown"), SHOWN.items())
def test_word_text_reads_as_it_is_shown(paragraph, shown):
    assert read("a.docx", word_of(paragraph)).text == f"{shown}\n\n{shown}"


def test_a_text_box_in_a_header_is_read_once():
    box = f"<w:r><w:pict><w:txbxContent><w:p>{run('Boxed')}</w:p></w:txbxContent></w:pict></w:r>"
    assert read("a.docx", word_of(run("Head") + box)).text.startswith("Head\nBoxed\n\n")


@pytest.mark.parametrize("gap", ["gridBefore", "cellDel"])
def test_a_value_keeps_its_column_beside_a_missing_cell(gap):
    document = docx.Document()
    table = document.add_table(2, 2)
    for cell, text in zip(table._cells, ["Hotel", "Meal", "SECRET", "30"], strict=True):
        cell.text = text
    row, mark = table.rows[1]._tr, parse_xml(f'<w:{gap} {nsdecls("w")} w:val="1"/>')
    if gap == "cellDel":
        row.tc_lst[0].get_or_add_tcPr().append(mark)
    else:
        row.remove(row.tc_lst[0])
        row.get_or_add_trPr().append(mark)
    assert read("a.docx", samples.saved(document)).text.endswith("\n|  | 30 |")


def test_a_shape_in_open_text_joins_no_numbers():
    body = "<text:p>1<draw:rect><text:p>2</text:p></draw:rect>3</text:p>"
    assert read("a.odt", samples.open_document("text", body)).text.split() == ["1", "2", "3"]


def test_a_list_style_gives_its_numbers():
    document, space = docx.Document(), nsdecls("w")
    level = '<w:lvl w:ilvl="0"><w:numFmt w:val="decimal"/><w:lvlText w:val="Art. %1"/></w:lvl>'
    outline = f'<w:abstractNum {space} w:abstractNumId="%d">%s</w:abstractNum>'
    definitions = [
        outline % (90, f'<w:styleLink w:val="Clauses"/>{level}'),
        outline % (91, '<w:numStyleLink w:val="Clauses"/>'),
        f'<w:num {space} w:numId="91"><w:abstractNumId w:val="91"/></w:num>',
    ]
    document.part.numbering_part.element.extend(map(parse_xml, definitions))
    paragraph = document.add_paragraph("Fees")
    paragraph._p.get_or_add_pPr().get_or_add_numPr().get_or_add_numId().val = 91
    assert read("a.docx", samples.saved(document)).text == "Art. 1 Fees"


def struck_cell(book, sheet):
    sheet.write("A1", 60, book.add_format({"font_strikeout": True}))
    sheet.write("B1", 40)


def old_struck_cell():
    sheet = (book := xlwt.Workbook()).add_sheet("Rates")
    sheet.write(0, 0, 60, xlwt.easyxf("font: struck_out on"))
    sheet.write(0, 1, 40)
    return samples.saved(book)


STRIKES = "".join(
    f'<style:style style:name="{name}"><style:text-properties'
    f' style:text-line-through-style="{name}"/></style:style>'
    for name in ("solid", "none")
)
OPEN_CELL = '<table:table-cell table:style-name="%s"><text:p>%d</text:p></table:table-cell>'
OPEN_ROW = f"<table:table-row>{OPEN_CELL * 2}</table:table-row>" % ("solid", 60, "", 40)
STRUCK = {
    "a.xlsx": lambda: samples.workbook(struck_cell),
    "a.xls": old_struck_cell,
    "a.ods": lambda: samples.open_document(
        "spreadsheet", f"<table:table>{OPEN_ROW}</table:table>", STRIKES
    ),
    "a.odt": lambda: samples.open_document(
        "text",
        '<text:p text:style-name="solid">60<text:span text:style-name="none">40</text:span>'
        "</text:p>",
        STRIKES,
    ),
    "a.rtf": lambda: RTF % r"{\striked1 60}40",
}


@pytest.mark.parametrize("name", STRUCK)
def test_a_price_that_is_struck_out_is_marked(name):
    text = read(name, STRUCK[name]()).text
    assert "~~60~~" in text and "40" in text and text.count("~~") == 2


def test_rtf_spaces_and_hyphens_at_which_no_line_breaks():
    assert read("a.rtf", RTF % r"10\_12\~days in C:\\_old").text == r"10-12 days in C:\_old"


@pytest.mark.parametrize("word", ["page", "sect", "column", "emspace", "enspace", "qmspace"])
def test_a_break_in_rtf_joins_no_numbers(word):
    assert read("a.rtf", RTF % f"10\\{word} 12").text.split() == ["10", "12"]


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (r"5 {\f3\fs20 m}g", "5 µg"),
        (r"\f3 \'a3\f0 5 m", "≤5 m"),
        (r"\uc1 5 {\f3\u-3987\'6d}g {\f4 \'fc}", "5 µg ✓"),
        (r'5 {\field{\*\fldinst SYMBOL 109 \\f "Symbol" \\s 12}{\fldrslt\f3}}g', "5 µg"),
        (r"{\listtext\pard\plain\f3 \'b7\tab}\pard\ls1 Fees {\f31 due}", "- Fees due"),
    ],
)
def test_signs_in_rtf(body, shown):
    fonts = (
        r"{\fonttbl\f0 Arial;{\f31 Calibri;}\f4\fnil\fcharset2 Wingdings;"
        r"\f3\fbidi \froman\fcharset2\fprq2{\*\panose 05050102010706020507}Symbol;}"
    )
    assert read("a.rtf", RTF % (fonts + body)).text.split() == shown.split()
