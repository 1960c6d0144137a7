from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cagserver.documents.formats.number_format import displayed

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'


@pytest.mark.parametrize(
    ("code", "value", "shown"),
    [
        ("General", 0.1 + 0.2, "0.3"),
        ("General", 1234567890123, "1234567890123"),
        ("General", -5.0, "-5"),
        ("General", True, "TRUE"),
        ('General" kg"', 5, "5 kg"),
        ("@", 5, "5"),
        ("0.00", "n/a", "n/a"),
        ("0.0%", 0.075, "7.5%"),
        ("0%", 0.285, "29%"),
        ("0.00", 2.675, "2.68"),
        ("0.00", 0.999, "1.00"),
        ("0.00", -0.001, "0.00"),
        ("0", 2.5, "3"),
        ("#.##", 0.5, ".5"),
        ("$#,##0.00", -1200, "-$1,200.00"),
        ("#,##0.00\\ [$€-407]", 1200, "1,200.00 €"),
        ("[$CHF] 0.00", 3, "CHF 3.00"),
        ("#,##0.00 USD", 3, "3.00 USD"),
        ("#,##0;[Red]-#,##0", -5, "-5"),
        ("#,##0;[Red]#,##0", -5, "-5"),
        (ACCOUNTING, -3.5, "$(3.50)"),
        (ACCOUNTING, 0, "$-"),
        ('0.0,,"M"', 1234567, "1.2M"),
        ('[>=1000]0.0,"k";0', 1500, "1.5k"),
        ('[>=1000]0.0,"k";0', -15, "-15"),
        ("[<=9999999]###-####;(###) ###-####", 5551234567, "(555) 123-4567"),
        ("000-00-0000", 12345678, "012-34-5678"),
        ("0.00E+00", 12345, "1.23E+04"),
        ("0.0E+00", 0.000999, "1.0E-03"),
        ("# ?/?", 1.5, "1 1/2"),
        ('# ?/16" in"', 0.25, "4/16 in"),
        ("?/?", 1.5, "3/2"),
        (";;;", 5, ""),
        (";;;", "hidden", ""),
        ("DD.MM.YYYY", 46085, "04.03.2026"),
        ("[$-409]d-mmm-yy;@", 46085, "4-Mar-26"),
        ("[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", 46085, "Wednesday, March 04, 2026"),
        ('yyyy"年"m"月"d"日"', 46085, "2026年3月4日"),
        ('[$-411]ggge"年"m"月"d"日";@', 46085, "2026-03-04"),
        ("[$-404]e/m/d h:mm", 46085.5, "2026-03-04 12:00"),
        ("m/d(aaa)", 46085, "3/4(Wed)"),
        ("m/d/yy h:mm AM/PM", 46085.75, "3/4/26 6:00 PM"),
        ("hh:mm:ss", 0.354166666666, "08:30:00"),
        ("[h]:mm", 1.5, "36:00"),
        ("mm:ss.0", 0.001, "01:26.4"),
        ("yyyy", 1e12, "1000000000000"),
    ],
)
def test_formats(code, value, shown):
    assert displayed(value, code) == shown


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(-(10**14), 10**14))
def test_cents_are_exact(cents):
    assert displayed(cents / 100, "#,##0.00") == f"{Decimal(cents).scaleb(-2):,.2f}"


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.floats(), st.text('0#?.,%/;@"\\_*[]<$E+-ymdhs1 ', max_size=10))
def test_no_format_costs_a_workbook(value, code):
    assert isinstance(displayed(value, code), str)
