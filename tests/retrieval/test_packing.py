import pytest

from cagserver.retrieval import quote
from cagserver.retrieval.sentences import MOST_SENTENCES, sentence_spans
from retrieval.handbook import count_tokens, index_of


def filler(topic, count=8):
    return " ".join(
        f"Nothing of note happened near {topic} on day {n} either." for n in range(count)
    )


def focus(texts, query, budget, earlier=()):
    quoted = quote(index_of(texts).search(query, budget, earlier, lexical=True))
    assert sum(count_tokens(quoted)) <= budget
    return "\n\n".join(quoted)


@pytest.mark.parametrize(
    "parts",
    [
        ["It opens at seven.", " ", "It shuts at nine."],
        ["The limit for a night in a hotel in any large city\nis 180 euros.", " ", "Ask first."],
        ["Fee: 40 euros", "\n", "Deposit: 10 euros"],
        ["Bring approx. three copies.", "\r\n", "- one", "\r\n", "- two"],
        ["", "| a | b |\n|---|---|\n", "| Not here. Ask IT. | 2 |", "\n", "| c | 3 |"],
        ["Run this:", "\n", "```\nmake\n\nMake it. Now\n```", "\n", "Then wait."],
        ["食堂中午开放。", "  ", "晚上关门。"],
    ],
)
def test_sentences_rows_and_items_are_told_apart(parts):
    text = "".join(parts)
    assert [text[a:b] for a, b in sentence_spans(text)] == [part for part in parts[::2] if part]


def test_a_passage_of_many_lines_loses_none():
    text = "\n".join(f"- item {n}" for n in range(100))
    spans = sentence_spans(text)
    assert len(spans) <= MOST_SENTENCES
    assert "\n".join(text[start:end] for start, end in spans) == text


def test_long_passages_share_a_small_budget_under_one_label():
    first = f"{filler('Leeds')} The deposit for a bicycle is 40 euros. {filler('York')}"
    second = f"{filler('Bath')} The deposit for a scooter is 90 euros. {filler('Hull')}"
    text = focus({"hire.md": f"{first}\n\n{second}"}, "What is the deposit?", 30)
    assert text == (
        "[hire.md]\nThe deposit for a bicycle is 40 euros.\nThe deposit for a scooter is 90 euros."
    )


def test_a_clear_winner_that_fits_is_kept_whole():
    rule = "Dogs are welcome on Fridays. The kitchen is out of bounds. So is the workshop."
    texts = {"a.md": rule, "b.md": f"Fridays are quiet. {filler('Leeds')}"}
    assert rule in focus(texts, "Are dogs welcome on Fridays?", 30)


@pytest.mark.parametrize(
    ("before", "answer", "query"),
    [
        ("Okafor came in 1979. ", "She designed the rain gauge.", "Who designed the rain gauge?"),
        ("Never covered:\n- theft\n- fire\n", "- lightning damage", "lightning damage"),
        ("Can I bring my dog?\n", "Only on Fridays.", "Can I bring my dog?"),
    ],
)
def test_a_sentence_brings_what_it_cannot_be_read_without(before, answer, query):
    text = focus({"a.md": f"{filler('Leeds', 2)}\n{before}{answer}\n{filler('York')}"}, query, 19)
    assert before.splitlines()[0].strip() in text
    assert answer in text


def test_a_question_for_a_figure_prefers_the_sentence_that_has_one():
    text = f"The ferry sails rather rarely. {filler('Leeds', 1)[:20]}. The ferry sails at 7 daily."
    assert focus({"a.md": text}, "When does the ferry sail?", 10).endswith("at 7 daily.")


ROWS = "\n".join(
    f"| {name} | {n}0 | {n} kg |" for n, name in enumerate(["Auk", "Tern", "Wren", "Rook"], 1)
)
TABLE = {"a.md": f"| model | price | weight |\n|---|---|---|\n{ROWS}"}


def test_rows_of_one_table_share_its_header():
    text = focus(TABLE, "price of Auk and Rook", 24)
    assert text.splitlines()[1:] == [
        "| model | price | weight |",
        "|---|---|---|",
        "| Auk | 10 | 1 kg |",
        "| Rook | 40 | 4 kg |",
    ]


def test_a_follow_up_keeps_to_the_row_that_was_talked_about():
    text = focus(TABLE, "And the weight?", 20, ["What is the price of the Wren?", "30."])
    assert text.endswith("|---|\n| Wren | 30 | 3 kg |")


@pytest.mark.parametrize("gap", ["; ", " "])
def test_of_a_sentence_over_the_budget_the_matching_words_are_kept(gap):
    names = [f"delegate number {n} of the board" for n in range(60)]
    names[41] = "the treasurer Ilse Varga"
    texts = {"a.md": f"Present were {gap.join(names)}.", "b.md": "Who knows?"}
    assert "treasurer Ilse Varga" in focus(texts, "Who is the treasurer?", 60)


def test_a_sparing_search_leaves_out_what_adds_little():
    index = index_of(
        {
            "travel.md": "# Hotels\n\nThe hotel limit is $180 a night. London is exempt.",
            "office.md": "# Doors\n\nAt night the doors lock.",
            "cards.md": "# Cards\n\nYour card has a limit.",
        }
    )
    question = "What is the hotel limit per night?"
    assert len(index.search(question, 100)) > 1
    [passage] = index.search(question, 100, sparing=True)
    assert passage.text.endswith("$180 a night. London is exempt.")
