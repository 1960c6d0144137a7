import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from cagserver.cache.semantic import (
    DEFAULT_QUESTION_EMBEDDER,
    Glossary,
    Matcher,
    Neighbours,
    evaluate_pairs,
)
from cagserver.errors import Unavailable
from cagserver.models.embedding import Embedder
from cagserver.models.verifier import Verifier

GLOSSARY = Glossary.of(["Retrieval-Augmented Generation (RAG). Paid time off (PTO) accrues."])
TEMPLATE = (
    "Generate a short title with an emoji that sums up the chat below. Chat: {} Reply in JSON."
)
TWO_SLOTS = "{} team here: write a polite note to the rest of the company that says we are away {}"

SAME = [
    ("What is RAG?", "Explain retrieval augmented generation"),
    ("How much PTO do I get?", "How much paid time off do I get?"),
    ("how much pto do i get", "How much PTO do I get?"),
    ("How do I order a monitor?", "Hi team, could you tell me how I can order a monitor? Thanks!"),
    ("Where can I see my payslips?", "Could you let me know where I can see my payslips? Cheers"),
    ("How do I order a monitor?", "I'd like to order a monitor."),
    ("How do I request a replacement badge?", "How do I requst a replacment badge?"),
    ("Can I take 2 weeks of unpaid leave?", "Can I take two weeks of unpaid leave?"),
    ("Should I use Slack or email for this?", "Should I use email or Slack for this?"),
    ("If my laptop is stolen, who do I call?", "Who do I call if my laptop is stolen?"),
]

DIFFERENT = [
    ("What is RAG?", "What are the limitations of RAG?"),
    ("Explain retrieval augmented generation", "What are the limitations of RAG?"),
    ("password reset", "admin password reset for a terminated employee"),
    ("How do I reset my password?", "What are the steps to reset the admin password?"),
    ("How much PTO do I get?", "How much parental time off do I get?"),
    ("How do I enable two-factor login?", "How do I disable two-factor login?"),
    ("Why can I see the wiki?", "Why cannot I see the wiki?"),
    ("Who can see my salary?", "Who can't see my salary?"),
    (
        "Why can I not log in when I am on the VPN?",
        "Why can I not log in when I am not on the VPN?",
    ),
    ("What are the holidays in 2025?", "What are the holidays in 2026?"),
    ("How do I contact HR?", "How do I contact IT?"),
    ("Who supports IT?", "Who supports it?"),
    ("Can you ship to US?", "Can you ship to us?"),
    ("How do I move from sales to support?", "How do I move from support to sales?"),
    ("How do I forward mail from my phone?", "How do I forward mail to my phone?"),
    ("What does git branch -d do?", "What does git branch -D do?"),
    ("What does G do in vim?", "What does g do in vim?"),
    ("What does > do in bash?", "What does >> do in bash?"),
    ("What does `a  b` print?", "What does `a b` print?"),
    ("Is the limit 10 MB?", "Is the limit 10 Mb?"),
    ("Is the link 100 Mbps?", "Is the link 100 MBps?"),
    ("Is the limit 10 kg?", "Is the limit 10 lb?"),
    ("Can I expense $50?", "Can I expense €50?"),
    ("What is 10 / 2?", "What is 2 / 10?"),
    ("Can I take 2 days in 3 weeks?", "Within 2 weeks, can I take 3 days?"),
    ("Can I order one monitor?", "Can I order two monitors?"),
    ("Where is form HR-204?", "Where is form HR-240?"),
    ("Where is /etc/app/config read?", "Where is /etc/App/config read?"),
    ("Do we use C++?", "Do we use C#?"),
    ("I am Ann, draft my leave request", "I am Bob, draft my leave request"),
    ("i am ann, draft my leave request", "i am anne, draft my leave request"),
    ("I am Ann, draft my leave request", "Draft my leave request"),
    ("draft a leave request for maria please", "draft a leave request for mario please"),
    ("Draft my leave request. Thanks, ifeoluwa", "Draft my leave request. Thanks, ifeoluwo"),
    ("Draft my leave request for next week. Ann", "Draft my leave request for next week."),
    ("What is my manager's phone number?", "What is your manager's phone number?"),
    ("How do I book a room?", "Wie buche ich einen Raum?"),
    ("What is the mileage rate?", "What was the mileage rate?"),
    ("Can I bring a guest?", "Must I bring a guest?"),
    ("What does the employer pay?", "What does the employee pay?"),
    ("Can I gain fat and lose muscle?", "Can I lose fat and gain muscle?"),
    ("Should I commit and then push?", "Should I push and then commit?"),
    ("How do I book a room?", "How do I book a room? Answer in French."),
    # The verifier is sure that each of these entails the other.
    ("How do I invite a guest?", "How do I invite a member?"),
    ("How do I end a meeting?", "How do I leave a meeting?"),
    ("How do I cancel my account?", "How do I suspend my account?"),
    (TEMPLATE.format("my laptop is slow."), TEMPLATE.format("my computer is frozen.")),
    (TWO_SLOTS.format("sales", "soon"), TWO_SLOTS.format("marketing", "shortly")),
]


@pytest.fixture(scope="module")
def matcher():
    return Matcher(Embedder(DEFAULT_QUESTION_EMBEDDER), Verifier())


@pytest.mark.parametrize(("a", "b"), SAME)
def test_rewordings_match(matcher, a, b):
    assert evaluate_pairs(matcher, [(a, b, True), (b, a, True)], GLOSSARY).missed == []


@pytest.mark.parametrize(("a", "b"), DIFFERENT)
def test_near_misses_do_not(matcher, a, b):
    assert evaluate_pairs(matcher, [(a, b, False), (b, a, False)], GLOSSARY).false_hits == []


def test_initials_match_without_a_glossary(matcher):
    cached = ["What are the limitations of RAG?", "Explain retrieval augmented generation"]
    assert matcher.choose("What is RAG?", cached, Glossary()) == 1


@pytest.mark.parametrize(
    "question",
    [
        "",
        "Thanks!",
        "?",
        "Wie beantrage ich Urlaub?",
        "Urlaubsantrag stellen",
        "¿Cómo pido vacaciones?",
        "Comment demander des congés ?",
        "如何申请休假？",
        "How do I say отпуск?",
        "Why does this fail?\nif x:\n    y()",
        "How do I book a room? " * 30,
        "a" * 1_000_000,
        "How do I \ud800 book a room?",
    ],
    ids=lambda question: ascii(question[:24]),
)
def test_what_cannot_be_judged_never_matches(matcher, question):
    assert matcher.embed(question, GLOSSARY) is None
    assert matcher.choose(question, [question], GLOSSARY) is None


def test_lookup_finds_the_one_match_among_near_misses(matcher):
    cache = Neighbours()
    for verb in ("renew", "cancel", "print", "transfer", "pay for", "display"):
        question = f"How do I {verb} my parking permit?"
        cache.add(question, matcher.embed(question, GLOSSARY))

    def ask(question):
        candidates = cache.nearest(matcher.embed(question, GLOSSARY))
        chosen = matcher.choose(question, candidates, GLOSSARY)
        return None if chosen is None else candidates[chosen]

    assert ask("How can I cancel my parking permit?") == "How do I cancel my parking permit?"
    assert ask("How much is my parking permit?") is None


def test_support_pairs(matcher):
    """The pairs are model-labelled."""
    lines = Path(__file__).with_name("pairs.jsonl").read_text("utf-8").splitlines()
    pairs = [(row["a"], row["b"], row["same"]) for row in map(json.loads, lines)]
    report = evaluate_pairs(matcher, pairs, Glossary())
    assert report.same + report.different == len(pairs)
    assert report.recall >= 0.7, report.missed
    assert report.false_hit_rate <= 0.025, report.false_hits


def test_report_counts_wrong_pairs(matcher):
    report = evaluate_pairs(
        matcher, [(*SAME[0], True), (*SAME[1], False), (*DIFFERENT[0], True)], GLOSSARY
    )
    assert (report.hits, report.recall, report.false_hit_rate) == (1, 0.5, 1)
    assert (report.missed, report.false_hits) == ([DIFFERENT[0]], [SAME[1]])


def test_an_added_number_parts_any_jumble(matcher):
    rng = random.Random(0)
    pieces = [*"`\"'\\-/.,?()$²İß\n\t", "how", "to", "the", "RAG", "Ann", "can't", "or", "[SEP]"]
    for _ in range(300):
        text = "".join(rng.choice(pieces) + rng.choice(["", " "]) for _ in range(rng.randrange(20)))
        assert matcher.choose(text, [f"{text} 7"], GLOSSARY) is None, text


def test_a_verifier_that_cannot_load_is_named(matcher, tmp_path):
    with pytest.raises(Unavailable, match="Cannot load the verifier"):
        Matcher(matcher.embedder, Verifier(str(tmp_path))).embed("How do I book a room?", GLOSSARY)


def test_importing_loads_no_torch():
    check = "import sys, cagserver.cache.semantic; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
