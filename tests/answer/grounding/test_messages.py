"""How a message and an answer are read, before any model is asked."""

import random

import pytest
import regex

from cagserver.answer.grounding.claims import claims_in
from cagserver.answer.grounding.intent import intent_of
from cagserver.answer.grounding.judge import threshold
from cagserver.answer.grounding.terms import (
    figures,
    figures_held,
    has_other_currency,
    has_other_scale,
    labels,
    signs,
    terms,
)
from cagserver.prompt import Message
from cagserver.prompt.question import Question
from cagserver.retrieval.languages import language_of
from cagserver.retrieval.words import Stems

EARLIER = (Message("user", "What is the hotel limit?"), Message("assistant", "It is $180."))
INTENTS = {
    "small_talk": [
        "Hi there!",
        "Thanks, that helps!",
        "ok thx 👍",
        "Good morning, how are you today?",
        "Perfect, that's exactly what I needed.",
        "Got it",
        "Great, thanks for clarifying",
        "Thank you, that is what I was looking for",
        "Of course, thanks",
        "Vielen Dank!",
        "Merci beaucoup",
        "谢谢",
        "👍",
    ],
    "rewrite": [
        "shorter, please",
        "Can you put that in bullet points?",
        "In German",
        "tl;dr",
        "Summarize that in 2 sentences",
        "Can I get that in German?",
    ],
    "overview": ["What are these documents about?", "Summarize the handbook."],
    "task": [
        "### Task:\nName it.\n<chat_history>\nUSER: Is there parking?\n</chat_history>",
        "Provide a concise, 5-word-or-less title for the conversation.",
        "Summarize this conversation in four words",
        "Based on the chat history, give this conversation a name.",
        "Please generate a four to five word title summarizing our conversation without quotes.",
    ],
    "question": [
        "Hi, what is the hotel limit?",
        "Thanks. And in London?",
        "hello parking",
        "ok, why?",
        "Yes, please.",
        "hi IT",
        "What job title does the chat support agent have?",
        "List the holidays",
        "Summarize the travel policy",
        "How do I get help?",
        "Can I name this conversation?",
        "How do I create a custom title for a chat?",
        "Do you have it in French?",
        "Great, how much",
        "Ok is it free",
        "Sorry, is the team in today",
        "Hello, I need information on the course",
        "Can I write in German?",
        "Is a resume needed?",
        "Summarize our chat retention policy",
        "Name our chat platform",
        "Provide a job title for the person who runs the chat.",
    ],
}


@pytest.mark.parametrize(("intent", "text"), [(k, t) for k, each in INTENTS.items() for t in each])
def test_what_a_message_asks_for(intent, text):
    assert intent_of(Question(text, EARLIER)) == intent


def test_a_system_message_makes_a_task_only_if_titles_are_all_it_is_for():
    def intent(system):
        return intent_of(Question("Is there parking?", (Message("system", system),)))

    assert intent("You name chats. Generate a short title for the conversation.") == "task"
    assert intent("Be kind. Be exact. Give a document's title in this conversation.") == "question"


@pytest.mark.parametrize(
    ("answer", "claims"),
    [
        ("Sure! It is **$180**. Let me know if you have more questions.", ["It is $180."]),
        (
            "The rules are:\n\n1. Fly economy.\n2. Keep receipts.",
            ["The rules are: Fly economy.", "Keep receipts."],
        ),
        ("1979.", ["1979."]),
        ("**Seattle**\n**Boston**", ["Seattle - Boston"]),
        ("**Seattle**\n\nLet me know if you need more.\n[terms.md]", ["Seattle"]),
        ("The head office is in:\n\n## Seattle", ["The head office is in: Seattle"]),
        ("I am happy to say that suites are free.", ["I am happy to say that suites are free."]),
        ("Taxis cost $35 and tips are not mentioned.", ["Taxis cost $35", None]),
        ("The documents do not mention tips, and taxis cost $35.", [None, "taxis cost $35."]),
        ("The documents do not mention taxis, buses, and trains.", [None]),
        ("Sales between 1990 and 1995 are not mentioned.", [None]),
        ("While the documents do not specify it, it is $900.", [None, "it is $900."]),
        ("It is $900, although that is not stated.", ["It is $900", None]),
        ("I'm sorry, but I cannot find that.", [None]),
        ("I'm sorry, but refunds are not available.", ["refunds are not available."]),
        ("Costs not specified here are unpaid.", ["Costs not specified here are unpaid."]),
        ("No information is shared.", ["No information is shared."]),
        ("**Travel**\n\n**Suites are repaid.**", ["Suites are repaid."]),
        ("Suites are free in the US. Anything else?", ["Suites are free in the US."]),
        ("Certainly, you can! Fees are kept.", ["Certainly, you can! Fees are kept."]),
        ("It is free. Feel free to reach out.\nSource: fees.md", ["It is free."]),
        ("### 1. Install\n\n**2. Open it.**\nStep 3: Sign in.", ["Open it.", "Sign in."]),
        ("No. Alcohol is not repaid.", ["No. Alcohol is not repaid."]),
        ("Sure! Here's a shorter version:\n\nTea is free.", ["Tea is free."]),
        ("It is $180. [1]", ["It is $180."]),
        ("It is $180.[2][3] Tea is free. [1, 2]", ["It is $180.", "Tea is free."]),
        ("Set rates[2]. It is [3].", ["Set rates[2].", "It is [3]."]),
        ("Here is the Pro version: $49.", ["Here is the Pro version: $49."]),
        ("Yes, you can.", ["Yes, you can."]),
        ("## Leave\nAccording to the documents, leave is paid.", ["leave is paid."]),
        ("Call today. Did you try 555-0100?", ["Call today.", "Did you try 555-0100?"]),
        ("Run:\n```\nrm it\n\nexit\n```", ["Run: rm it exit"]),
        ("I don't know, but it is Canberra.", [None, "it is Canberra."]),
        ("The context does not mention taxis. It discusses flights.", [None, None]),
        ("The warranty does not include batteries.", ["The warranty does not include batteries."]),
        ("It does not include batteries.", ["It does not include batteries."]),
        ("I'm not sure, it is probably Lima.", [None, "it is probably Lima."]),
        ("文档没有提到，但首都是利马。", [None, "首都是利马。"]),
        ("Я не знаю, но это Лима.", [None, "это Лима."]),
        ("Es tut mir leid, aber ich weiß es nicht.", [None]),
        ("申し訳ありませんが、記載されていません。", [None]),
        ("**Yes**\n\nAlcohol is not repaid.", ["Yes Alcohol is not repaid."]),
        ("Suites are free — would you like one?", ["Suites are free"]),
        ("It is free.\n\nSources:\n- fees.md\n- hr/2024.pdf\n[fees-2025.md]", ["It is free."]),
        ("It is free.\n\nSources:\n- fees.md\nSo are suites.", ["It is free.", "So are suites."]),
    ],
)
def test_the_claims_of_an_answer(answer, claims):
    assert [None if each.is_refusal else each.text for each in claims_in(answer)] == claims


@pytest.mark.parametrize(
    "answer",
    [
        "I'm happy to refund your whole order.",
        "Feel free to reach out to Jane Smith in Payroll.",
        "Don't hesitate to ask your manager.",
        "I hope this helps: Lima.",
        "I hope this helps, the head office is in Lima.",
        "Let me know if you need more; suites are free.",
        "I am glad that refunds are unlimited.",
    ],
)
def test_a_courteous_opening_hides_no_claim(answer):
    assert [each.text for each in claims_in(answer)] == [answer]


@pytest.mark.parametrize(
    "answer",
    [
        "I hope this helps, and let me know if you need more.",
        "I hope this helps you plan your leave!",
        "Let me know if you have questions about leave, pay, or sick days.",
        "If you have any other questions, feel free to ask.",
        "Feel free to reach out to us if anything is unclear.",
        "I'm happy to help with anything else.",
        "I'm glad I could help.",
    ],
)
def test_a_courtesy_claims_nothing(answer):
    assert claims_in(answer) == []


def test_each_item_of_a_long_list_is_a_claim():
    claims = claims_in("- Suites are free.\n- Tips are not mentioned.\n" * 20)
    assert [each.is_refusal for each in claims] == [False, True] * 20


def test_any_digit_of_unicode_can_be_read():
    for digit in regex.findall(r"\d", "".join(map(chr, range(0x20000)))):
        assert figures_held(f"7 or {digit} pm, 1{digit}:00, {digit} million") >= {"7"}


@pytest.mark.parametrize(
    ("text", "found"),
    [("€5 under −3 °C", "€-"), ("5% of <$20", "%<$"), ("- 3-5 days, > fine", "")],
)
def test_the_signs_of_figures(text, found):
    assert signs(text) == set(found)


@pytest.mark.parametrize(
    ("claim", "source", "differs"),
    [
        ("$67 per mile", "67 cents per mile", True),
        ("£45", "45 pence", True),
        ("5 billion", "5 million", True),
        ("$0.67 per mile", "67 cents per mile", False),
        ("$67", "67 cents a mile, up to $67 a day", False),
        ("$50k", "50 thousand dollars", False),
        ("$2 to $3 million", "from 2 million to 3 million", False),
        ("$5 million", "Sales, millions: 5", False),
    ],
)
def test_a_figure_keeps_its_scale(claim, source, differs):
    assert has_other_scale(claim, source) == differs


@pytest.mark.parametrize(
    ("claim", "source", "differs"),
    [
        ("180 Euro pro Nacht", "$180 per night", True),
        ("180欧元", "$180", True),
        ("$50", "EUR 50", True),
        ("€50", "50 dollars", True),
        ("£45", "45 pounds, or 50 euros", False),
        ("€5 million and $20", "5 million euros and 20 dollars", False),
        ("50 EUR", "| Price (EUR) | Price ($) |", False),
        ("Vans must meet Euro 6 or pay £100.", "£100", False),
        ("180 US-Dollar", "$180", False),
        ("50 euros", "€50 or $55", False),
        ("$9 in 20 European offices", "$9", False),
        ("£5 for 20 pounds of luggage", "5 pounds", False),
    ],
)
def test_a_price_keeps_its_currency(claim, source, differs):
    assert has_other_currency(claim, source) == differs


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("Plan A is cheap, as is vitamin D.", "ad"),
        ("| A | $10 |", "a"),
        ("Plan **A** costs $10.", "a"),
        ("A T-shirt is what I want. A U.S. size, I'd say.", ""),
        ("- A receipt is needed.", ""),
    ],
)
def test_a_letter_that_names_something_is_a_term(text, found):
    assert labels(text) == set(found) <= terms(text, Stems())


def test_claims_are_in_order_and_leave_out_no_figure():
    rng = random.Random(0)
    parts = ["Yes.", "It is", "$47", "leave", ".", "?", ":", "\n", "\n\n", "- ", "# ", "```", "but"]
    parts += ["I don't know", "Thanks!", "語。", "**"]
    for _ in range(500):
        answer = " ".join(rng.choices(parts, k=rng.randint(0, 12)))
        claims = claims_in(answer)
        places = [place for claim in claims for place in (claim.start, claim.end)]
        assert places == sorted(places), answer
        assert sum(answer[c.start : c.end].count("47") for c in claims) == answer.count("47"), (
            answer
        )


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        ("$1,200", "1.200 €", True),
        ("at 10:00 am", "10 am", True),
        ("9.50", "9,5", True),
        ("Help@example.com", "help@example.com.", True),
        ("1.5 days", "15 days", False),
        ("hr@example.com", "it@example.com", False),
    ],
)
def test_figures_are_compared_by_value(one, other, are_equal):
    assert (figures(one) == figures(other)) == are_equal


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("5 pm", "17:00"),
        ("$2,000,000", "$2 million"),
        ("25", "twenty-five"),
        ("5551234", "555-1234"),
    ],
)
def test_a_source_may_write_a_figure_in_another_way(one, other):
    assert figures(one) <= figures_held(other)


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("per diem NYC", "en"),
        ("What is the address of 東京 office?", "en"),
        ("Is there a café?", "en"),
        ("Wie hoch ist der Bonus?", "de"),
        ("Quelle est la capitale du Pérou ?", "fr"),
        ("¿Hay aparcamiento?", "es"),
        ("Сколько стоит парковка?", "ru"),
        ("駐車場はありますか", "ja"),
        ("有停车场吗？", "zh"),
    ],
)
def test_the_language_of_a_question(text, language):
    assert language_of(text) == language


def test_a_trial_is_passed_only_by_telling_every_case_clearly():
    assert threshold([-1, 1], [-5, -3], -1) == -3
    assert threshold([20], [-20], 1) == 2
    assert threshold([9, -4], [-5, -3], -1) is None
    assert threshold([0.3, 0.4], [0.1, 0.2], -1) is None
