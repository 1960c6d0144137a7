import anthropic
import pytest

from cagserver.api.anthropic.messages import char_locations
from cagserver.engines.protocol import Finish
from cagserver.prompt.events import Answer, Citation, Source
from support.judging import agreeing_engine
from support.keys import bearer
from support.messages import client, plain, streamed, text_of
from support.scripted import pieces
from support.servers import user

TRAVEL = "trips/travel.md"
HOTEL = "The hotel limit is $180 per night."
SICK = "Employees get ten paid sick days per year."
MADE_UP = "Taxis may cost $777 a day."
WARNING = "\n\nNote: the documents do not back all of this answer."


def cited(server, ask, says, key="staff"):
    """Each block's text and quotes, which are checked against the documents."""
    server.engine.script = lambda call: pieces(says)
    with client(server, key, default_headers={"Cache-Control": "no-cache"}) as sdk:
        reply = ask(sdk, "What are the hotel limit and the sick days?")
    for each in (each for block in reply.content for each in block.citations or ()):
        # A public key is told a title in place of the path.
        path = each.document_title if key == "staff" else {"Travel": TRAVEL}[each.document_title]
        text = server.http.get(f"/v1/documents/{path}", headers=bearer("staff")).json()["text"]
        assert text[each.start_char_index : each.end_char_index] == each.cited_text
        assert reply.cag["sources"][each.document_index]["path"] == (path if key == "staff" else "")
    assert all(text_of(reply)[c["start"] : c["end"]] in says for c in reply.cag["citations"])
    return [(block.text, [c.cited_text for c in block.citations or ()]) for block in reply.content]


@pytest.mark.parametrize("ask", [plain, streamed])
def test_the_first_block_is_the_whole_answer_with_its_quotes(grounded, ask):
    says = f"{HOTEL}\n\n- {SICK} I hope this helps."
    assert cited(grounded, ask, says) == [(says, [HOTEL, SICK])]


@pytest.mark.parametrize("ask", [plain, streamed])
@pytest.mark.parametrize("says", [f"{HOTEL} {MADE_UP}", f"{MADE_UP} {HOTEL}"])
def test_no_citation_vouches_for_what_is_made_up(grounded, ask, says):
    assert cited(grounded, ask, says) == [(says + WARNING, [])]


def test_a_public_key_gets_only_what_is_backed(grounded):
    assert cited(grounded, streamed, f"{HOTEL} {MADE_UP}", "site") == [(HOTEL, [HOTEL])]


def test_the_rest_of_a_clients_sentence_is_not_vouched_for(grounded):
    grounded.engine.script = lambda call: pieces(" $180 per night.")
    begun = {"role": "assistant", "content": "The hotel limit is not"}
    with client(grounded, "staff") as sdk:
        reply = plain(sdk, [*user("What is the hotel limit?"), begun])
    assert (text_of(reply), reply.cag["verdict"]) == (" $180 per night.", "unchecked")
    assert reply.content[0].citations is None


def test_strict_grounding_refuses_to_go_on_from_a_clients_words(serve):
    server = serve(engine=agreeing_engine(), grounding="strict")
    begun = {"role": "assistant", "content": "The hotel limit is not"}
    with client(server) as sdk, pytest.raises(anthropic.BadRequestError, match="strict"):
        plain(sdk, [*user("What is the hotel limit?"), begun])
    assert not server.engine.calls


@pytest.mark.parametrize(("more", "places"), [("", [11]), ("**\n", [11]), (" 词", [])])
def test_an_unchecked_answer_is_cited_only_if_all_its_words_are(more, places):
    source, finish = Source("a.md", "one two", start=7), Finish("stop", 1, 0, 1)
    cites = (Citation(2, 6, 0, "two"),)
    answer = Answer(f"- Two.{more}", "", finish, "full", "", (source,), 0, citations=cites)
    assert [each["start_char_index"] for each in char_locations(answer)] == places
