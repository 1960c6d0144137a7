"""Seeded odd input for the parsers that are our own: none may crash, hang or lose a word."""

import random
import re
from itertools import count

import pytest

from cagserver.documents.conversion import Conversion
from cagserver.documents.formats.dispatch import convert
from cagserver.documents.formats.number_format import displayed
from cagserver.documents.formats.numerals import spell
from cagserver.documents.formats.text import convert_text
from cagserver.documents.formats.web import convert_html
from cagserver.documents.layout.document import to_markdown
from cagserver.documents.layout.page import Page, Rule, Word

MARKDOWN = "# ¦\n¦\n\n¦a¦ ¦`¦```¦<!--¦-->¦<sup>¦</sup>¦> ¦- ¦\t¦{#¦}¦[¦](¦**¦---¦&#xd800;"
FRONT_MATTER = 'a: ¦title: ¦ ¦\n¦\n  ¦- ¦[¦]¦{¦}¦"¦:¦? ¦*a¦#¦|¦a #¦"\\ud800"¦"\\U99999999"'
NUMBER_FORMAT = (
    '0¦#¦?¦.¦,¦%¦E+¦/¦8¦ ¦;¦@¦"¦\\¦_¦[¦[h]¦[>5]¦yyyy¦m¦d¦h¦s¦ſ¦AM/PM¦General¦' + "#" * 120
)
RTF = r"{¦}¦\super ¦\sub ¦\up6 ¦\par ¦\cell ¦{\listtext ¦\bin9 ¦\u55357?¦\'e9¦a¦1¦{\title "


def mixtures(pieces, number):
    chance = random.Random(0)
    for _ in range(number):
        yield "".join(chance.choices(pieces.split("¦"), k=chance.randint(1, 14)))


def assert_sound(result):
    assert not re.search("[\ud800-\udfff\ufdd0-\ufdd2]", result.text + result.title)
    assert all(0 <= start < len(result.text) for start, _ in result.anchors)


@pytest.mark.parametrize(
    ("form", "pieces"),
    [("{}", MARKDOWN), ("---\na: 1\n{}\n---\n", FRONT_MATTER)],
    ids=["text", "front matter"],
)
def test_any_markdown_is_read(form, pieces):
    for mixture in mixtures(pieces, 800):
        result = convert_text(f"{form.format(mixture)}\nFact".encode(), ".md")
        assert_sound(result)
        assert "Fact" in result.text, mixture


def test_any_rtf_gives_text_or_a_reason():
    for mixture in mixtures(RTF, 60):
        result = convert(rb"{\rtf1 Fact\par %s}" % mixture.encode(), ".rtf", 2**20)
        assert_sound(result)
        assert "Fact" in result.text or result.reason, mixture


def test_any_number_format_shows_any_value():
    for code in mixtures(NUMBER_FORMAT, 800):
        for value in (0, -1234.5678, 45000.75, 1e300, "text"):
            assert isinstance(displayed(value, code), str)
    assert displayed(1e300, "0." + "#" * 120) == "1" + "0" * 300


def test_a_character_that_yaml_spells_in_two_halves():
    result = convert_text(b'---\ntitle: "Launch \\ud83d\\ude80"\n---\nText', ".md")
    assert result.title == "Launch 🚀"


@pytest.mark.parametrize(
    "text",
    [
        "---\naliases: [" + "/docs/hr/leave/, " * 40 + "]\nalias: " + "a/b/c/d " * 40 + "X\n---\n",
        "# Title {#" + "a" * 250_000 + "\n",
        "---\ntitle: " + "a " * 15_000 + "b\n---\n# " + "a " * 110_000 + "\n",
    ],
    ids=["aliases", "id", "title"],
)
def test_markdown_that_a_careless_pattern_would_search_for_minutes(text):
    """The server reads it in its own process, with no deadline."""
    assert convert_text(f"{text}Fact".encode(), ".md").text.endswith("Fact")


def test_a_fault_in_reading_one_text_file_costs_no_other(kb):
    kb.write({"a.md": f"# &#{'1' * 5000};", "b.md": "Fact"}).read()
    assert kb.texts["b.md"] == "Fact" and kb.reports["a.md"].status == "failed"


@pytest.mark.parametrize(
    "opening", ["<footer>a", "<div class=sidebar>a", "<div role=tablist><li>a"]
)
def test_margins_and_tabs_that_are_never_closed(opening):
    assert "It is 25 days." in convert_html(Conversion(opening * 400 + "<p>It is 25 days.")).text


def test_a_list_that_starts_at_a_billion_is_numbered_in_digits():
    assert {spell(10**9, style) for style in ("lowerLetter", "upperRoman")} == {"1000000000"}


def scattered_page(chance, numbers):
    """Words in rough columns, some on top of each other, among lines that nearly make a grid."""
    fillers = ["the", "text.", "12", "2024", "$", "•", "1.", "well-", "Total:", "年假"]
    columns, y, words = sorted(chance.sample(range(20, 560, 30), chance.randint(1, 5))), 100, []
    for _ in range(chance.randint(1, 12)):
        size, y = chance.choice([10, 10, 10, 6, 20]), y + chance.choice([12, 12, 14, 30, 0, 3])
        for x in chance.sample(columns, chance.randint(1, len(columns))):
            for _ in range(chance.choice([1, 1, 2, 5])):
                text = chance.choice(fillers) if chance.random() < 0.5 else f"w{next(numbers)}w"
                right = x + len(text) * size / 2
                words.append(Word(text, x, right, y, size, len(words), "space"))
                x = right + 0.3 * size
    ys = [chance.uniform(90, y + 10) for _ in range(chance.choice([0, 3, 6]))]
    across = [Rule(at, chance.choice(columns) - 4, 590) for at in ys]
    down = [Rule(x - 4, chance.choice(ys), max(ys)) for x in [*columns, 594] if ys]
    return Page(0, 792, words, across, down)


def test_no_layout_loses_a_word():
    for seed in range(150):
        chance, numbers = random.Random(seed), count()
        pages = [scattered_page(chance, numbers) for _ in range(chance.randint(1, 3))]
        result = to_markdown(pages)
        assert {f"w{n}w" for n in range(next(numbers))} <= set(re.findall(r"w\d+w", result.text))
        assert len(result.page_starts) == len(pages)


def test_column_names_with_no_line_between_them_all_stay():
    rows = [["Depot", "Hotel", "Meal"], ["", "night", "day"], ["Bonn", "120", "30"]]
    cells = [(x, y, text) for y, row in enumerate(rows) for x, text in enumerate(row) if text]
    words = [
        Word(text, 110 + 100 * x, 140 + 100 * x, 315 + 20 * y, 10, order)
        for order, (x, y, text) in enumerate(cells)
    ]
    across = [Rule(y, 100, 400) for y in (300, 320, 340, 360)]
    down = [Rule(x, 320 if x == 300 else 300, 360) for x in (100, 200, 300, 400)]
    assert "| Depot | Hotel | Meal |" in to_markdown([Page(0, 792, words, across, down)]).text
