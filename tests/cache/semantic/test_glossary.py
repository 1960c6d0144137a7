import pytest

from cagserver.cache.semantic import Glossary


@pytest.mark.parametrize(
    "text",
    [
        "Staff earn Paid Time Off (PTO) monthly.",
        'Staff earn paid time-off ("PTO").',
        "Staff earn **paid\ntime off** (PTO).",
        "PTO (paid time off) accrues.",
        "- **PTO**: paid time off for any reason",
        "| PTO | Paid time off |",
        "PTO stands for paid time off.",
    ],
)
def test_definitions(text):
    assert Glossary.of([text]).expand("My PTO? My pto?") == "My paid time off? My paid time off?"


def test_small_words_need_no_letter():
    glossary = Glossary.of(["The Family and Medical Leave Act (FMLA); a statement of work (SOW)"])
    assert glossary.expand("FMLA, SOWs") == "family and medical leave act, statement of works"


@pytest.mark.parametrize(
    "texts",
    [
        ["Ask your manager (PTO)."],
        ["Paid time off (PTO)", "The parent teacher organization (PTO)"],
    ],
)
def test_false_or_ambiguous_definitions_are_left_out(texts):
    assert Glossary.of(texts).expand("PTO") == "PTO"


def test_ordinary_words_and_codes_are_left_alone():
    glossary = Glossary.of(["A corrective action request (CAR).", "Park your car."])
    text = "My car, form CAR-12, /docs/CAR, --CAR, CAR.pdf"
    assert glossary.expand(text) == text
    assert glossary.expand("a CAR.") == "a corrective action request."
