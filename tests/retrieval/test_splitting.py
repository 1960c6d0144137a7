import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cagserver.documents.corpus import Document
from cagserver.retrieval.splitting import split


def outline(text, page_starts=()):
    return [(p.heading, p.page, p.text) for p in split(Document("a.md", text, page_starts))]


def test_passages_carry_the_headings_above_them():
    text = "# A\n\none\n\n## B ##\ntwo\n\n### C\n\nthree\n\n## D\n\nfour\n\nE\n===\n\nfive"
    assert [(heading, body) for heading, _, body in outline(text)] == [
        ("A", "one"),
        ("A > B", "two"),
        ("A > B > C", "three"),
        ("A > D", "four"),
        ("E", "five"),
    ]


def test_a_comment_in_a_code_block_is_no_heading():
    code = "```sh\n# install\n\nmake\n```"
    assert outline(f"# A\n\n{code}\n\n# B\n\nx") == [("A", None, code), ("B", None, "x")]


def test_a_heading_with_nothing_under_it_is_kept():
    assert [text for *_, text in outline("# Closed on Friday\n# B\n\nx\n\n# Last")] == [
        "# Closed on Friday",
        "x",
        "# Last",
    ]


@pytest.mark.parametrize("gap", ["\n\n", "\r\n\r\n", "\n \n\n"])
def test_long_paragraphs_stay_whole_and_apart(gap):
    paragraphs = [f"Sentence {n} of this one.\nIt goes on. " * 90 + "End." for n in range(3)]
    assert [text for *_, text in outline(gap.join(paragraphs))] == paragraphs


def test_a_question_stays_with_its_answer():
    text = "Can I bring my dog?\n\nYes, on Fridays."
    assert outline(text) == [("", None, text)]


def test_no_passage_crosses_a_page():
    assert outline("one two\nthree", (0, 4, 4, 8)) == [
        ("", 1, "one"),
        ("", 3, "two"),
        ("", 4, "three"),
    ]


@pytest.mark.parametrize("cell", ["x", "wide " * 250])
def test_a_large_table_parts_between_rows_and_repeats_its_header(cell):
    header = "| sku | note |\n| --- | --- |"
    rows = [f"| S{n} | {cell} |" for n in range(2000 if cell == "x" else 50)]
    passages = split(Document("a.md", "Stock:\n\n" + "\n".join([header, *rows])))
    assert len(passages) > 10
    assert all(p.quoted.count(header) == 1 for p in passages)
    assert [line for p in passages for line in p.text.split("\n") if line[:3] == "| S"] == rows


@pytest.mark.parametrize("unit", ["word ", "Short sentence. ", "x", "字", "line\n"])
def test_text_without_structure_is_cut_small_and_kept(unit):
    text = unit * (60_000 // len(unit))
    passages = split(Document("a.txt", text))
    assert max(len(p.text.encode()) for p in passages) < 1000
    assert "".join("".join(p.text for p in passages).split()) == "".join(text.split())


PARTS = ["\n", "\n\n", "\r\n", " ", "# ", "## ", "```", "~~~", "---", "===", "| a |", "|---|", "- "]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*PARTS, "Q", "é字😀:", "Q and more. " * 200]), max_size=30),
    st.lists(st.integers(0, 60), max_size=3),
)
def test_passages_are_ordered_slices_that_lose_no_word(parts, breaks):
    text = "".join(parts)
    passages = split(Document("a.md", text, tuple(sorted(n for n in breaks if n <= len(text)))))
    reached = 0
    for passage in passages:
        assert passage.text and passage.start >= reached
        reached = passage.start + len(passage.text)
        assert text[passage.start : reached] == passage.text
    assert sum((p.heading + p.text).count("Q") for p in passages) >= text.count("Q")
