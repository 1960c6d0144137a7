"""A slide is read by where its boxes stand, in whatever order they were made."""

import random

import pptx
import pytest
from pptx.util import Cm

from cagserver.documents.formats.boxes import Place, arranged
from cagserver.documents.formats.dispatch import convert
from documents import samples


def grid(*rows, top=3, step=2):
    """Boxes of 6 by 2 cm."""
    return [
        (text, Place(1 + 7 * x, top + step * y, 6, 2))
        for y, row in enumerate(rows)
        for x, text in enumerate(row)
        if text
    ]


def powerpoint(boxes):
    deck = pptx.Presentation()
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    for text, place in boxes:
        shapes.add_textbox(*map(Cm, place)).text = text
    return read(".pptx", samples.saved(deck))


def open_presentation(boxes):
    frames = "".join(
        f'<draw:frame xmlns:svg="urn:svg" svg:x="{x}cm" svg:y="{y * 10}mm" svg:width="{width}cm" '
        f'svg:height="{height}cm"><draw:text-box><text:p>'
        f"{'<text:line-break/>'.join(text.splitlines())}</text:p></draw:text-box></draw:frame>"
        for text, (x, y, width, height) in boxes
    )
    return read(".odp", samples.open_document("presentation", f"<draw:page>{frames}</draw:page>"))


def read(suffix, data):
    return convert(data, suffix, 10**7).text.replace("| --- | --- |\n", "").split("\n\n")


PLANS = grid(["Basic", "Pro"], ["$10", "$50"])
LAYOUTS = {
    "one below the other": (grid(["First"], ["Then"], ["Last"]), ["First", "Then", "Last"]),
    "cards": (PLANS, ["| Basic | Pro |\n| $10 | $50 |"]),
    "cards that overlap a little": (
        grid(["Basic", "Pro"], ["$10", "$50"], step=1.7),
        ["| Basic | Pro |\n| $10 | $50 |"],
    ),
    "cards on two lines": (
        PLANS + grid(["Team", "Site"], ["$90", "$400"], top=9),
        ["| Basic | Pro |\n| $10 | $50 |", "| Team | Site |\n| $90 | $400 |"],
    ),
    "cards between remarks": (
        [("Monthly", Place(1, 0, 13, 2)), *PLANS, ("Without tax", Place(1, 9, 4, 1))],
        ["Monthly", "| Basic | Pro |\n| $10 | $50 |", "Without tax"],
    ),
    "an empty cell": (
        grid(["Basic", "Pro"], ["", "Phone"], ["$10", "$50"]),
        ["| Basic | Pro |\n|  | Phone |\n| $10 | $50 |"],
    ),
    "lists under headings": (
        grid(["Allowed", "Banned"], ["Tea\nWater", "Beer\nWine"]),
        ["Allowed", "Tea\nWater", "Banned", "Beer\nWine"],
    ),
    "lists beside labels": (
        grid(["Allowed", "Tea\nWater"], ["Banned", "Beer\nWine"]),
        ["Allowed", "Tea\nWater", "Banned", "Beer\nWine"],
    ),
    "a side panel": (
        [*grid(["First"], ["Then"]), ("Aside", Place(9, 3, 4, 4))],
        ["First", "Then", "Aside"],
    ),
    "a heading over one column": (
        grid(["", "Banned"], ["Drink\nenough", "Beer\nWine"]),
        ["Drink\nenough", "Banned", "Beer\nWine"],
    ),
    "words strewn about": (
        [*grid(["One", "Two"]), ("Three", Place(2, 6, 2, 2)), ("Four", Place(11, 6, 2, 2))],
        ["One", "Two", "Three", "Four"],
    ),
    "right to left": (grid(["שני", "ראשון"]), ["ראשון", "שני"]),
}


@pytest.mark.parametrize("write", [powerpoint, open_presentation])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_order_of_making_changes_nothing(write, name):
    boxes, expected = LAYOUTS[name]
    for order in (boxes, boxes[::-1], random.Random(0).sample(boxes, len(boxes))):
        assert write(order) == expected


def test_a_placeholder_stands_where_its_layout_or_master_has_it():
    deck = pptx.Presentation()
    compared = deck.slides.add_slide(deck.slide_layouts[4])
    texts = ["Drinks", "Allowed", "Tea\nWater", "Banned", "Beer\nWine"]
    for shape, text in zip(list(compared.placeholders), texts, strict=True):
        shape.text = text
        compared.shapes._spTree.insert(2, shape._element)
    plain = deck.slides.add_slide(deck.slide_layouts[1])
    plain.placeholders[1].text = "Second"
    plain.shapes.add_textbox(Cm(2), 0, Cm(20), Cm(1)).text = "First"
    assert read(".pptx", samples.saved(deck)) == [
        *("## Drinks", "- Allowed", "- Tea\n- Water", "- Banned", "- Beer\n- Wine"),
        *("First", "- Second"),
    ]


def test_a_group_is_read_as_one():
    deck = pptx.Presentation()
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    for card in (PLANS[1::2], PLANS[::2]):
        group = shapes.add_group_shape().shapes
        for text, place in reversed(card):
            group.add_textbox(*map(Cm, place)).text = text
    assert read(".pptx", samples.saved(deck)) == ["Basic", "$10", "Pro", "$50"]


@pytest.mark.parametrize("place", [None, Place(0, 0, 5, 5)])
def test_the_files_order_stays_where_places_tell_nothing(place):
    assert arranged([("B", Place(0, 1, 5, 5)), ("A", place)]) == "B\n\nA"


def test_every_box_is_read_once():
    rng = random.Random(0)
    for _ in range(2000):
        texts = [f"box{n}" + rng.choice(["", "", "\nmore"]) for n in range(rng.randint(0, 12))]
        places = [
            Place(*rng.choices(range(6), k=2), *rng.choices([0, 1, 1, 3], k=2)) for _ in texts
        ]
        found = arranged(list(zip(texts, places, strict=True))).split()
        assert sorted(w for w in found if w.isalnum()) == sorted(" ".join(texts).split())
