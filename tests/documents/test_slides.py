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
TABLE = "| Basic | Pro |\n| $10 | $50 |"
RATES = grid(["Hotel", "$180"], ["Meals", "$60"])


def by_column(boxes):
    return sorted(boxes, key=lambda box: box[1])


@pytest.mark.parametrize("write", [powerpoint, open_presentation])
@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        (grid("A", "B", "C", "D"), ["A", "B", "C", "D"]),
        (grid("ABCD"), ["A", "B", "C", "D"]),
        (grid(["שני", "ראשון"]), ["ראשון", "שני"]),
        (PLANS, [TABLE]),
        (grid(["Basic", "Pro"], ["$10", "$50"], step=1.7), [TABLE]),
        (
            PLANS + grid(["Team", "Site"], ["$90", "$400"], top=9),
            [TABLE, "| Team | Site |\n| $90 | $400 |"],
        ),
        ([("Monthly", Place(1, 0, 13, 2)), *PLANS], ["Monthly", TABLE]),
    ],
)
def test_the_order_of_making_changes_nothing(write, boxes, expected):
    for order in (boxes, boxes[::-1], random.Random(0).sample(boxes, len(boxes))):
        assert write(order) == expected


@pytest.mark.parametrize(
    "boxes",
    [
        by_column(grid(["Allowed", "Banned"], ["Tea\nWater", "Beer\nWine"])),
        grid(["Allowed", "Tea\nWater"], ["Banned", "Beer\nWine"]),
        by_column(grid(["Sales\nOslo", "Legal\nRome"], ["ext 101", "ext 102"])),
        by_column(grid(["Allowed", "Banned"], ["Tea", "Beer"], ["", "Gin"], ["", "Rum"])),
        by_column(grid(["", "Most popular", ""], ["Basic", "Pro", "Team"], ["$10", "$50", "$90"])),
        by_column(grid(["Basic"], ["$10"]) + grid(["", "Pro"], ["", "$50"], top=2)),
        grid(["One", ""], ["", "Two"], ["Three", ""], ["", "Four"]),
        [*grid(["One", "Two"]), ("Three", Place(2, 6, 2, 2)), ("Four", Place(11, 6, 2, 2))],
    ],
)
def test_boxes_that_were_made_in_reading_order_stay_in_it(boxes):
    assert arranged(boxes) == "\n\n".join(text for text, _ in boxes)


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([*RATES, ("Aside", Place(16, 3, 4, 4))], ["| Hotel | $180 |\n| Meals | $60 |", "Aside"]),
        (
            by_column(PLANS) + by_column(grid(["Team", "Site"], ["$90", "$400"], top=7)),
            [TABLE, "| Team | Site |\n| $90 | $400 |"],
        ),
        ([*PLANS, ("Without tax", Place(1, 9, 4, 1))], [TABLE, "Without tax"]),
        (
            grid(["Hotel", "$180"], ["Meals\n(abroad)", "$60"]),
            ["| Hotel | $180 |\n| Meals (abroad) | $60 |"],
        ),
        (
            [*grid(["b"], ["a"], step=-2), *grid(["", "d"], ["", "c"], top=1, step=-2)],
            ["a", "b", "c", "d"],
        ),
        (
            grid(["", "Pro"], ["", "$50"], top=2) + grid(["Basic"], ["$10"]),
            ["Basic", "$10", "Pro", "$50"],
        ),
    ],
)
def test_a_value_stays_with_its_label(boxes, expected):
    assert powerpoint(boxes) == expected


def test_a_placeholder_stands_where_its_layout_or_master_has_it():
    deck = pptx.Presentation()
    compared = deck.slides.add_slide(deck.slide_layouts[4])
    texts = ["Drinks", "Allowed", "Tea\nWater", "Banned", "Beer\nWine"]
    for shape, text in zip(compared.placeholders, texts, strict=True):
        shape.text = text
    for shape in list(compared.placeholders)[:3]:
        compared.shapes._spTree.append(shape._element)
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
