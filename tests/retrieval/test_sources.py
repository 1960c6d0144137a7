import pytest

from retrieval.handbook import HANDBOOK, index_of

INDEX = index_of(HANDBOOK | {"zh.md": "员工每年享有十五天带薪年假。"})
VACATION = "How many vacation days do staff get?"


def places(answer, question, among=None):
    return [(p.path, p.heading) for p in INDEX.sources(answer, question, among)]


@pytest.mark.parametrize(
    ("question", "answer", "place"),
    [
        ("When was the company founded?", "1979", ("history.md", "History")),
        (
            "When was it founded?",
            "According to the documents, the answer is 1979.",
            ("history.md", "History"),
        ),
        ("Do staff get vacation?", "Yes, 25 days.", ("leave.md", "Leave > Staff")),
        (VACATION, "25", ("leave.md", "Leave > Staff")),
        ("How large is the garage?", "25", ("parking.md", "Parking")),
        ("And for managers?", "30 days.", ("leave.md", "Leave > Managers")),
        ("Does the insurance cover orthodontics?", "Yes.", ("health.md", "Health")),
        (
            "Who founded the company?",
            "It was Marta Okafor, an engineer.",
            ("history.md", "History"),
        ),
        ("Go on.", "Marta Okafor founded the company in a shed.", ("history.md", "History")),
        ("年假有多少天？", "十五天", ("zh.md", "")),
    ],
)
def test_an_answer_names_the_passage_behind_it(question, answer, place):
    assert places(answer, question) == [place]


def test_each_part_of_an_answer_has_its_source():
    answer = "1. Staff get 25 days of paid vacation.\n2. The insurance covers dental treatment."
    assert {path for path, _ in places(answer, "What are the perks?")} == {"leave.md", "health.md"}


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("How do I get help?", "I don't know."),
        (VACATION, "The documents do not say how many vacation days staff get."),
        (VACATION, "I'm sorry, but I cannot find that."),
        (VACATION, "Staff get 40 days of paid vacation a year."),
        (VACATION, "Dragons guard the moon, which is made of cheese."),
        (VACATION, "1979"),
        (VACATION, ""),
        ("Is there a swimming pool on the roof?", "Yes."),
        ("Hello", "Hello! How can I help you today?"),
        ("Good morning", "Good morning!"),
        ("Thanks!", "You're welcome."),
        ("年假有多少天？", "月亮是奶酪做的，每年都有龙看守。"),
    ],
)
def test_what_nothing_supports_has_no_source(question, answer):
    assert places(answer, question) == []


def test_only_what_the_model_was_given_can_be_a_source():
    question = "When was the company founded?"
    assert places("1979", question, INDEX.search(question, 30)) == [("history.md", "History")]
    assert places("1979", question, INDEX.search("garage", 30)) == []
    assert places("1979", question, []) == []
