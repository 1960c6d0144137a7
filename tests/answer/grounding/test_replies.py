"""Verdicts, citations and what is shown, with the real entailment model and scripted answers."""

import json
import re
import threading

import pytest

from cagserver.errors import Overloaded
from support.scripted import ScriptedEngine, pieces, quoting
from support.servers import InProcess, eventually, user, write_files

DOCUMENTS = {
    "travel.md": "# Travel\n\nThe hotel limit is $180 per night. In New York it is $260 per night."
    "\n\nAlcohol is not reimbursed.",
    "leave.md": "# Leave\n\n## Vacation\n\nEmployees get 25 days of paid vacation per year.\n\n"
    "## Sickness\n\nEmployees get ten paid sick days per year.",
    "terms.md": "# Terms\n\n## No Refunds\n\nFees are not refundable.\n\n## Subpoenas\n\n"
    "Records cost $10 per user.\n\n## Contact\n\nThe head office is in Portland.",
    "albatross.md": "# Albatross\n\nThe Albatross costs $99. The warranty covers the battery. "
    "It is waterproof.",
    "dental.md": "# Dental\n\nPlan B covers braces.",
    "car.md": "# Driving\n\nDrivers are paid 67 cents per mile.",
    "zh.md": "员工每年享有十五天带薪年假。",
    "heron.md": "# Heron\n\nThe Heron costs $49. The warranty covers the battery.",
}
HOTEL = "What is the hotel limit?"
WARNING = "\n\nNote: the documents do not back all of this answer."
DECLINE = "I can't find that in the documents."


def able_judge(prompt):
    """Leans towards no, as real models do."""
    if "small talk" in prompt:
        return 3 if "lifesaver" in prompt else -3
    asked = prompt.rpartition("or explanation.")[2].rpartition("Answer:")[2]
    asked = asked.rpartition("Statement:")[2]
    is_no = re.search("late|café|runs|Peru|Yes, dogs|moon|Mond|lifesaver", asked)
    return -9 if is_no else -8 if "Hmm" in asked and "Passage:" not in prompt else -2


def start(folder, judge=None, **flags):
    write_files(folder / "kb", DOCUMENTS)
    engine = ScriptedEngine()
    engine.judge = judge or engine.judge
    return InProcess(folder, engine, **{"grounding": "on"} | flags)


@pytest.fixture(scope="module")
def weak(tmp_path_factory):
    server = start(tmp_path_factory.mktemp("weak"), semantic="on")
    yield server
    server.stop()


@pytest.fixture
def able(tmp_path):
    servers = []

    def serve(**flags):
        servers.append(start(tmp_path, able_judge, **flags))
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()


def reply(server, question, says, **more):
    server.engine.script = lambda call: pieces(says)
    response = server.ask(question, **{"headers": {"Cache-Control": "no-cache"}} | more)
    assert response.status_code == 200, response.text
    text, cag = response.json()["choices"][0]["message"]["content"], response.json()["cag"]
    cited = []
    for each in cag["citations"]:
        source = cag["sources"][each["source"]]
        assert each["quote"] in source["text"]
        cited.append((text[each["start"] : each["end"]], source["path"]))
    assert {path for _, path in cited} == {source["path"] for source in cag["sources"]}
    return cag["verdict"], text, cited


def chat(*turns):
    roles = ("user", "assistant")
    return [{"role": roles[place % 2], "content": text} for place, text in enumerate(turns)]


@pytest.mark.parametrize(
    ("question", "answer", "path"),
    [
        (HOTEL, "$180", "travel.md"),
        ("Which plan covers braces?", "Plan B", "dental.md"),
        (HOTEL, "Hotels may cost up to $180 a night.", "travel.md"),
        ("How many sick days do I get?", "You get 10 paid sick days a year.", "leave.md"),
        ("Is alcohol reimbursed?", "No.", "travel.md"),
        ("年假有多少天？", "员工每年享有十五天带薪年假。", "zh.md"),
        ("Can I get a refund?", "No, fees are not refundable.", "terms.md"),
        (
            chat("What does the Heron cost?", "$49", "What does the warranty cover?"),
            "The warranty covers the battery.",
            "heron.md",
        ),
    ],
)
def test_a_backed_answer_is_cited(weak, question, answer, path):
    assert reply(weak, question, answer) == ("supported", answer, [(answer, path)])


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        (HOTEL, "The hotel limit is $190 per night."),
        (HOTEL, "The hotel limit is $260 per night."),
        ("What is the hotel limit in London?", "The hotel limit in London is $180 per night."),
        ("How much does Enterprise cost per user?", "$10"),
        ("Can I get a refund?", "Yes, you can get a refund."),
        ("Is alcohol reimbursed?", "Yes."),
        ("Is alcohol reimbursed?", "Alcohol is reimbursed."),
        ("What does the Heron cost?", "The Heron costs $99."),
        ("Which plan covers braces?", "Plan A"),
        ("Which plan covers braces?", "Plan A covers braces."),
        ("What does the Heron cost?", "The Heron costs €49."),
        ("How much are drivers paid per mile?", "Answer: $67 per mile"),
        ("Where is the head office?", "The head office is in Seattle."),
        ("Where is the head office?", "**Seattle**"),
        ("Can I bring my dog?", "Can I bring my dog?"),
        (HOTEL, "[travel.md > Travel]"),
        ("What is the taxi limit?", "The hotel limit is $180 per night."),
        ("How do I reach the head office?", "Call 555-0100."),
        ("How many vacation days are there?", "Employees get ten paid sick days per year."),
        ("What is the capital of Peru?", "The documents do not say, but it is Lima."),
    ],
)
def test_an_unbacked_answer_says_so_and_is_not_cached(weak, question, answer):
    weak.admin("purge", {})
    assert reply(weak, question, answer) == ("unsupported", answer + WARNING, [])
    assert weak.cache(question) == "miss"


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("It is $900 (not stated in the documents).", "unsupported"),
        (
            "| City | Hotel | Meals |\n|---|---|---|\n| Paris | $900 | Not specified |",
            "unsupported",
        ),
        ("The hotel limit is $180 per night. Taxis cost $35, tips are not stated.", "unsupported"),
        ("The hotel limit is $180 per night. It is $260 in Rome if not specified.", "unchecked"),
        ("The limit for 2031 is not mentioned in travel-24.md.", "declined"),
    ],
)
def test_a_refusal_hides_no_figure(able, answer, verdict):
    assert reply(able(), "What is the hotel limit in 2031?", answer)[0] == verdict


def test_a_figure_in_a_tables_header_is_checked(able):
    server, first = able(), "The hotel limit is $180 per night."
    answer = f"{first}\n\n| Rome | $300 |\n|---|---|\n| New York | $260 |"
    assert reply(server, HOTEL, answer)[0] == "unsupported"
    assert reply(server, f"Hmm. {HOTEL}", answer)[1] == first


def test_strict_leaves_code_as_it_is(able):
    answer = "Put `trips/**/*.pdf` under the **hotel** limit:\n```\nsend(**bills)\n```"
    shown = reply(able(grounding="strict"), HOTEL, answer)[1]
    assert shown == answer.replace("**hotel**", "hotel")


def test_a_doubtful_question_gets_only_what_is_backed(able):
    server, question, backed = able(), f"Hmm. {HOTEL}", "Hotels may cost up to $180 a night."
    answered = ("supported", backed, [(backed, "travel.md")])
    assert reply(server, question, f"{backed} Breakfast costs $77.") == answered
    assert reply(server, question, "The hotel limit is $190.") == ("declined", DECLINE, [])
    assert reply(server, HOTEL, "The hotel limit is $190.")[0] == "unsupported"


def test_a_question_that_names_what_no_document_does_is_doubtful(able, weak):
    server, backed, made_up = able(), "The hotel limit is $180 per night.", "The limit is $190."
    unknown = "What is the hotel limit in Warsaw?"
    assert reply(server, unknown, made_up) == ("declined", DECLINE, [])
    assert reply(server, f"I am Kim. {HOTEL}", backed)[:2] == ("supported", backed)
    assert reply(server, "What is the hotel limit in Portland?", made_up)[0] == "unsupported"
    assert reply(weak, unknown, made_up)[0] == "unsupported"


def test_a_name_from_the_system_message_is_known(able):
    answer = "The Gold plan renews in March."
    turns = [{"role": "system", "content": answer}, *user("When does my Gold plan renew?")]
    assert reply(able(), turns, answer)[1] == answer


def test_only_the_backed_sentences_get_a_source(weak):
    backed = "The hotel limit is $180 per night."
    verdict, _, cited = reply(weak, HOTEL, f"{backed} Breakfast is included.")
    assert (verdict, cited) == ("unsupported", [(backed, "travel.md")])


def test_a_pronoun_stands_for_what_was_asked_about(weak):
    for name, price, verdict in (("Albatross", 99, "supported"), ("Heron", 49, "unsupported")):
        answer = f"The {name} costs ${price}. It is waterproof."
        assert reply(weak, f"What does the {name} cost?", answer)[0] == verdict


def test_an_overview_by_a_model_that_has_not_read_the_documents_is_checked(weak):
    asked, made_up = "What are these documents about?", "They describe volcanoes."
    assert reply(weak, asked, made_up)[0] == "unchecked"
    assert reply(weak, asked, made_up, cag={"mode": "retrieval"})[0] == "unsupported"


def test_a_model_that_fails_its_trial_is_never_asked_whether_to_decline(weak):
    assert weak.status()["grounding"] == {"declines": False, "checked_by": "entailment"}
    weak.engine.scored.clear()
    said = "The documents do not mention that."
    assert reply(weak, "Who lives on the moon?", said) == ("declined", said, [])
    assert not weak.engine.scored


@pytest.mark.parametrize("message", ["Thanks, that helps!", "shorter, please"])
def test_what_is_no_question_gets_no_passages_and_no_source(weak, message):
    turns = chat(HOTEL, "The hotel limit is $180 per night.", message)
    assert reply(weak, turns, "Sure: $180.") == ("chat", "Sure: $180.", [])
    assert "travel.md" not in weak.engine.calls[-1].own_text
    assert reply(weak, turns, "Taxis cost $35.")[0] == "unsupported"


@pytest.mark.parametrize(
    ("message", "answer", "verdict"),
    [
        ("ok", "Remember that suites are free.", "unsupported"),
        ("Thanks!", "You're welcome! Report a lost card to the head office.", "unsupported"),
        ("ok", "That's correct. Hotels may cost up to $180 a night.", "chat"),
        ("ok", "Alcohol is not reimbursed.", "chat"),
        ("hey", "It seems like you've just said hello. Please go ahead and ask.", "chat"),
        ("Who are you?", "I am an AI model. My purpose is to explain policies.", "chat"),
        ("What can you do?", "Topics:\n- Travel and hotels\n- Leave and sickness", "chat"),
        ("Hi", "Hello! It's a pleasure to meet you. Have fun on your trip.", "chat"),
        ("bye", "Enjoy your trip to the coast!", "chat"),
        ("Danke!", "Gern geschehen, das freut mich sehr.", "chat"),
        ("Simpler, please", "Your manager sets the hotel limit.", "unsupported"),
        ("Simpler, please", "The hotel limit is $180 per night, with breakfast.", "unsupported"),
        ("Simpler, please", "Hotels may cost up to $180 a night.", "chat"),
        ("Translate to German", "Das Limit für das Hotel ist 180 Euro pro Nacht.", "unsupported"),
        ("Translate to German", "Das Limit für das Hotel ist $180 pro Nacht.", "unchecked"),
    ],
)
def test_what_small_talk_or_a_rewrite_adds_must_be_backed(weak, message, answer, verdict):
    turns = chat(HOTEL, "The hotel limit is $180 per night.", message)
    assert reply(weak, turns, answer)[0] == verdict


def test_an_able_models_small_talk_is_checked_for_figures(able):
    server = able()
    assert reply(server, "Good evening!", "The moon is up late.")[0] == "chat"
    assert reply(server, "Good evening!", "Taxis cost $35.")[0] == "unsupported"


def test_an_able_model_judges_a_rewrite_by_the_last_answer(able):
    server, last = able(), "The documents cover travel and leave."
    turns = chat("What are these documents about?", last, "shorter")
    assert reply(server, turns, "They explain trips.")[0] == "chat"
    assert f"Passage:\n{last}" in server.engine.scored[-1]
    assert reply(server, turns, "They explain trips to the moon.")[0] == "unsupported"


def test_a_rewrite_may_not_join_the_wrong_words(weak):
    last = "The Heron costs $49 and the Albatross costs $99."
    turns = chat("What do they cost?", last, "shorter")
    assert reply(weak, turns, "The Heron costs $99.")[0] == "unsupported"


def test_a_rewrite_may_not_say_the_opposite(weak):
    turns = chat("Is alcohol reimbursed?", "Alcohol is not reimbursed.", "shorter")
    assert reply(weak, turns, "Alcohol is reimbursed.")[0] == "unsupported"
    assert reply(weak, turns, "Alcohol: not reimbursed.")[0] == "chat"


def test_strict_shows_a_rewrite_that_the_entailment_model_finds_backed(tmp_path):
    server, backed = start(tmp_path, grounding="strict"), "The hotel limit is $180 per night."
    turns = chat(HOTEL, backed, "shorter, please")
    try:
        assert reply(server, turns, "$180 per night.")[:2] == ("supported", "$180 per night.")
        assert reply(server, turns, "$190 per night.")[0] == "declined"
    finally:
        server.stop()


def test_a_rewrite_does_not_make_an_answer_better_than_it_was(weak):
    assert reply(weak, chat(HOTEL, "It is $900." + WARNING, "shorter"), "$900")[0] == "unsupported"
    assert (
        reply(weak, chat(HOTEL, "It is $180.", "shorter"), "Suites are free.")[0] == "unsupported"
    )


@pytest.mark.parametrize(
    ("question", "old", "new"),
    [
        (HOTEL, "The hotel limit is $150 per night.", "$180"),
        (HOTEL, "$150" + WARNING, "$180"),
        ("Where is the head office?", "It is in Seattle.", "Portland"),
    ],
)
@pytest.mark.parametrize("then", ["Is that so?", "shorter, please"])
def test_the_documents_win_over_an_earlier_answer(weak, question, old, new, then):
    reply(weak, chat(question, old, then), "Yes.")
    earlier = weak.engine.calls[-1].own_text.partition("Context:")[0]
    assert new in earlier
    assert not re.search("150|Seattle|Note:", earlier)


@pytest.mark.parametrize(
    ("asked", "old"),
    [
        ("I stay 3 nights. What is my hotel limit?", "Your limit for three nights is $540 in all."),
        ("Is a $250 room over the hotel limit?", "Yes, $250 is over the hotel limit per night."),
        ("What does the Heron cost?", "The Heron costs $49."),
        ("What does the Osprey cost?", "The Osprey costs $19."),
    ],
)
def test_an_earlier_answer_that_nothing_contradicts_stays(weak, asked, old):
    reply(weak, chat(asked, old, "What does the Albatross cost?"), "$99")
    assert old in weak.engine.calls[-1].own_text


def test_json_and_answers_from_a_tool_or_a_system_message_are_not_altered(weak):
    made_up = '{"limit": 190}'
    as_json = {"response_format": {"type": "json_object"}}
    assert reply(weak, HOTEL, made_up, **as_json) == ("unchecked", made_up, [])
    assert reply(weak, f"{HOTEL} Use JSON.", made_up) == ("unsupported", made_up, [])
    shipped = "Order 77 has shipped."
    for role, place in (("tool", 1), ("system", 0)):
        turns = user("Where is my order?")
        turns.insert(place, {"role": role, "content": "Order 77: shipped"})
        assert reply(weak, turns, shipped) == ("unchecked", shipped, [])
    turns = [{"role": "system", "content": "Never promise a full refund."}, *user("Refund?")]
    assert reply(weak, turns, "A full refund.")[0] == "unsupported"


def test_a_paraphrase_gets_only_a_supported_answer(weak):
    asked, again = "How many vacation days do I get?", "How many days of vacation do I get?"
    weak.admin("purge", {})
    reply(weak, asked, "You get 25 days of paid vacation per year.")
    eventually(lambda: weak.cache(again, headers={"Cache-Control": "max-age=99"}) == "semantic")
    reply(weak, asked, "I don't know.")
    assert (weak.cache(asked), weak.cache(again)) == ("exact", "miss")


def test_a_paraphrase_of_a_declined_question_does_not_get_the_next_closest_answer(weak):
    answered, declined = "How many vacation days do I get?", "How many days of vacation do I get?"
    weak.admin("purge", {})
    reply(weak, answered, "You get 25 days of paid vacation per year.")
    assert weak.cache(f"Hi, {declined}") == "semantic"
    reply(weak, declined, "I don't know.")
    assert weak.cache(f"Hello, {declined}") == "miss"


def test_citations_travel_as_annotations_in_both_apis(weak):
    weak.engine.script = lambda call: pieces("Hello! The hotel limit is $180 per night.")
    expected = {"start_index": 7, "end_index": 41, "url": "travel.md", "title": "Travel"}
    with weak.openai() as client:
        body = {"model": "any", "messages": user("And the hotel limit?")}
        with client.chat.completions.stream(**body) as stream:
            streamed = stream.get_final_completion()
        for completion in (streamed, client.chat.completions.create(**body)):
            [annotation] = completion.choices[0].message.annotations
            assert annotation.url_citation.model_dump() == expected
        with client.responses.stream(model="any", input="And the hotel limit?") as stream:
            [added] = [e for e in stream if e.type == "response.output_text.annotation.added"]
            [annotation] = stream.get_final_response().output[0].content[0].annotations
        assert annotation.model_dump() == {"type": "url_citation", **expected}
        assert json.loads(added.to_json())["annotation"] == annotation.model_dump()


def test_an_able_model_declines_in_the_askers_language_or_the_operators_words(able):
    server = able()
    assert server.status()["grounding"] == {"declines": True, "checked_by": "model"}
    assert reply(server, "Who lives on the moon?", "Aliens do.") == ("declined", DECLINE, [])
    assert "Dokumenten" in reply(server, "Wer wohnt auf dem Mond?", "Aliens.")[1]
    assert reply(server, "You are a lifesaver", "Rocks are old.")[0] == "chat"
    assert reply(server, HOTEL, "It is $180 a night.")[0] == "supported"
    assert reply(server, HOTEL, "It is $180 on the moon.")[0] == "unsupported"
    assert reply(server, HOTEL, "It is $190 a night.")[0] == "unsupported"
    reply(server, chat(HOTEL, "$180", "And in New York?"), "$260")
    assert f"Earlier question: {HOTEL}\nQuestion: And in New York?" in server.engine.scored[-1]
    eventually(lambda: not server.engine.running)
    assert server.status()["tenants"][0]["verdicts"]["declined"] == 2
    server.stop()

    server = able(decline_text="Ask the desk.")
    assert not server.engine.scored, "the trial's result is kept"
    assert server.text("Who lives on the moon?") == "Ask the desk."
    assert reply(server, HOTEL, "I don't know.")[1] == "I don't know.\n\nAsk the desk."


def test_an_answer_in_another_language_is_cited_through_its_translation(able):
    server, german = able(), "Alkohol wird nicht erstattet."
    english = "Is wine repaid?\nAlcohol is not reimbursed."
    server.engine.script = lambda call: [english if "Translate" in call.own_text else german]
    cag = server.ask("Wird mir der Wein erstattet?").json()["cag"]
    assert [each["quote"] for each in cag["citations"]] == ["Alcohol is not reimbursed."]


def test_strict_shows_only_what_is_backed(able):
    server = able(grounding="strict")
    first, last = "The hotel limit is $180 per night.", "Alcohol is not reimbursed."
    verdict, text, cited = reply(server, HOTEL, f"- {first}\n- Taxis cost $35.\n- {last}")
    assert (verdict, text) == ("supported", f"- {first}\n- {last}")
    assert [claim for claim, _ in cited] == [first, last]
    assert reply(server, HOTEL, f"It is $190. {last}") == ("declined", DECLINE, [])
    assert reply(server, HOTEL, f"**{first}**\n$900. {last}")[1] == f"{first}\n{last}"
    table = "| Place | Limit |\n|---|---|\n| New York | $260 |"
    assert reply(server, HOTEL, f"{table}\n| Rome | $300 |")[1] == table
    assert "dragons" not in reply(server, "Hello!", "Hello from the dragons.")[1]
    server.engine.script = lambda call: pieces("<think>It may be $190.</think> It is $190.")
    with server.stream(f"So: {HOTEL}") as stream:
        assert "$190" not in stream.read().decode()


def test_strict_streams_a_sentence_while_the_model_writes_on(able):
    server, goes_on = able(grounding="strict"), threading.Event()
    first = "The hotel limit is $180 per night."
    server.engine.script = lambda call: [*pieces(f"{first} Alcohol is"), goes_on, " free."]
    with server.stream(HOTEL) as stream:
        lines = stream.iter_lines()
        assert any(first in line for line in lines)
        goes_on.set()
        assert "[DONE]" in "".join(lines)


def test_an_answer_whose_check_failed_is_not_cached_and_not_shown_if_strict(able):
    def overloaded(prompt):
        if "Passage:" in prompt:
            raise Overloaded("Busy.")
        return 0

    for grounding, status in (("on", 200), ("strict", 503)):
        server = able(grounding=grounding)
        server.engine.judge, server.engine.script = overloaded, quoting(r"\$180")
        assert [server.ask(HOTEL).status_code for _ in range(2)] == [status] * 2
        assert len(server.engine.calls) == 2
        server.stop()


def test_off_asks_the_engine_nothing_more_and_cites_only_repeated_words(able):
    server = able(grounding="off")
    assert reply(server, HOTEL, "$180") == ("unchecked", "$180", [("$180", "travel.md")])
    assert reply(server, HOTEL, "It is $190.") == ("unchecked", "It is $190.", [])
    assert not server.engine.scored


def test_regenerate_gets_a_new_answer_if_the_client_asked_for_a_random_one(serve):
    server = serve()
    random = [server.cache(HOTEL, temperature=0.7, stream=True) for _ in range(8)]
    assert random == ["miss"] * 6 + ["exact"] * 2
    for fields in (
        {"stream": True},
        {"temperature": 0.6},
        {"temperature": 1, "seed": 1, "stream": True},
    ):
        assert [server.cache(HOTEL, **fields) for _ in range(2)] == ["miss", "exact"]
