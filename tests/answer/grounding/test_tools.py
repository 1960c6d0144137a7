"""Grounding beside tools, with a scripted model that is its own judge."""

import re

import pytest

from support.calling import TOOLS, calling_server, lookup, tagged
from support.scripted import ScriptedEngine, pieces
from support.servers import user, write_files

POLICY = "You can return an order within 30 days."
UNCOVERED = "Where is my parcel for the café?"
DECLINE = "Ask us by mail."
ARRIVED = [*user("Can I return order 17?"), *lookup('{"status": "arrived", "on": "2026-05-03"}')]


def judge(prompt):
    asked = re.split(r"or explanation\.|Answer:|Statement:|user\n", prompt)[-1]
    return -3 if re.search("late|café|runs|Peru|Yes, dogs|small talk|moon|arrive", asked) else 3


def start(folder, grounding):
    write_files(folder / "kb", {"returns.md": f"# Returns\n\n{POLICY}"})
    engine = ScriptedEngine()
    engine.judge = judge
    return calling_server(folder, engine, grounding=grounding, decline_text=DECLINE)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    started = {level: start(tmp_path_factory.mktemp(level), level) for level in ("on", "strict")}
    yield started
    for server in started.values():
        server.stop()


@pytest.fixture(params=["on", "strict"])
def server(request, servers):
    return servers[request.param]


def reply(server, question, says):
    server.engine.script = lambda call: pieces(says)
    body = server.ask(question, headers={"Cache-Control": "no-cache"}, tools=TOOLS).json()
    message, cag = body["choices"][0]["message"], body["cag"]
    cited = [message["content"][each["start"] : each["end"]] for each in cag["citations"]]
    return cag["verdict"], message["content"], cited, len(message.get("tool_calls", []))


@pytest.mark.parametrize("question", [UNCOVERED, "Can I return order 17?", "Great, thanks"])
@pytest.mark.parametrize("preamble", ["", "It is on the moon. I shall look there. Wait. "])
def test_a_call_is_neither_declined_nor_marked(server, question, preamble):
    verdict, text, _, calls = reply(server, question, preamble + tagged(id=17))
    assert (verdict, calls) == ("unchecked", 1)
    assert text in (None, preamble.strip())


def test_offering_tools_spares_a_text_no_check(server, servers):
    assert reply(server, "Can I return it?", POLICY) == ("supported", POLICY, [POLICY], 0)
    assert reply(server, UNCOVERED, "It is in Lima.") == ("declined", DECLINE, [], 0)
    expected = "unsupported" if server is servers["on"] else "declined"
    for made_up in ("You have 90 days.", "Please send it to the moon. Anything else?"):
        assert reply(server, "Can I return it?", made_up)[0] == expected


@pytest.mark.parametrize("question", [UNCOVERED, "Can I return it?"])
@pytest.mark.parametrize(
    "asking",
    [
        "Which order do you mean?",
        "I can help with that. Please provide your order number so I can look it up.",
        "To check this, I need the order ID.",
    ],
)
def test_the_model_may_ask_for_what_a_call_needs(servers, question, asking):
    assert reply(servers["on"], question, asking) == ("chat", asking, [], 0)


def test_an_answer_from_a_result_stays_as_it_is_and_cites_the_rule(server):
    mixed = "Order 17 arrived on 3 May, so you can return it within 30 days."
    assert reply(server, ARRIVED, mixed) == (
        "unchecked",
        mixed,
        ["you can return it within 30 days."],
        0,
    )
    for text in ("It should arrive tomorrow.", "I cannot find that order."):
        assert reply(server, [*user(UNCOVERED), *lookup("{}")], text) == ("unchecked", text, [], 0)


def test_an_earlier_result_excuses_only_what_draws_on_it(servers):
    later = [*ARRIVED, {"role": "assistant", "content": "Yes."}, *user(UNCOVERED)]
    server, recalled = servers["on"], "It arrived on 3 May."
    assert reply(server, later, recalled) == ("unchecked", recalled, [], 0)
    assert reply(server, later, "Parking on the moon costs $8.")[0] == "unsupported"
    assert reply(server, later, POLICY)[0] == "supported"
