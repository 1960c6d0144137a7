import random

import pytest

from cagserver.api.anthropic.citations import citations_of_whole, text_blocks
from cagserver.engines.protocol import Finish
from cagserver.prompt.events import Answer, Citation, Source
from support.keys import bearer
from support.messages import client, plain, streamed, text_of
from support.scripted import pieces
from support.servers import user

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
        document = server.http.get(f"/v1/documents/{each.document_title}", headers=bearer("staff"))
        assert (
            document.json()["text"][each.start_char_index : each.end_char_index] == each.cited_text
        )
        assert reply.cag["sources"][each.document_index]["path"] == each.document_title
    assert all(text_of(reply)[c["start"] : c["end"]] in says for c in reply.cag["citations"])
    return [(block.text, [c.cited_text for c in block.citations or ()]) for block in reply.content]


def test_each_claim_is_a_block_with_its_own_quotes(grounded):
    says = f"{HOTEL}\n\n- {SICK} I hope this helps."
    assert cited(grounded, plain, says) == [
        (HOTEL, [HOTEL]),
        (f"\n\n- {SICK}", [SICK]),
        (" I hope this helps.", []),
    ]
    assert cited(grounded, streamed, says) == [(says, [HOTEL, SICK])]


def test_no_citation_vouches_for_what_is_made_up(grounded):
    says = f"{HOTEL} {MADE_UP}"
    assert cited(grounded, plain, says) == [(HOTEL, [HOTEL]), (f" {MADE_UP}{WARNING}", [])]
    assert cited(grounded, streamed, says) == [(says + WARNING, [])]


def test_a_first_block_that_is_made_up_keeps_its_warning(grounded):
    says = f"{MADE_UP} {HOTEL}"
    assert cited(grounded, plain, says) == [(says + WARNING, [])]


def test_a_public_key_gets_only_what_is_backed(grounded):
    assert cited(grounded, streamed, f"{HOTEL} {MADE_UP}", "site") == [(HOTEL, [HOTEL])]


def test_the_rest_of_a_clients_sentence_is_not_vouched_for(grounded):
    grounded.engine.script = lambda call: pieces(" $180 per night.")
    begun = {"role": "assistant", "content": "The hotel limit is not"}
    with client(grounded, "staff") as sdk:
        reply = plain(sdk, [*user("What is the hotel limit?"), begun])
    assert (text_of(reply), reply.cag["verdict"]) == (" $180 per night.", "unchecked")
    assert reply.content[0].citations is None


@pytest.mark.parametrize("seed", range(3))
def test_blocks_add_up_to_the_answer_and_cite_only_their_own_claim(seed):
    chance, source = random.Random(seed), Source("a.md", "one two three", start=7)
    for _ in range(200):
        text, citations = "", []
        for number in range(chance.randint(0, 5)):
            text += chance.choice(["", " ", "\n\n- ", "**", " loose 词 "])
            start, text = len(text), f"{text}claim{number}."
            quotes = chance.sample(source.text.split(), chance.randint(0, 2))
            citations += [Citation(start, len(text), 0, quote) for quote in quotes]
        text += chance.choice(["", "\n", "** "]) if text else ""
        verdict = chance.choice(["unsupported", "unchecked"])
        finish, more = Finish("stop", 1, 0, 1), {"verdict": verdict, "citations": tuple(citations)}
        answer = Answer(text, "", finish, "full", "", (source,), 0, **more)
        blocks = text_blocks(answer)
        assert "".join(block["text"] for block in blocks) == text
        for block in blocks:
            assert block["text"].strip()
            own = [c for c in citations if text[c.start : c.end] in block["text"]]
            if block["citations"] or verdict == "unchecked":
                assert [c["cited_text"] for c in block["citations"] or ()] == [c.quote for c in own]
            if block["citations"]:
                assert (block["text"].count("claim"), "loose" in block["text"]) == (1, False)
        is_all_cited = "loose" not in text and text.count("claim") == len(
            {c.end for c in citations}
        )
        assert bool(citations_of_whole(answer)) == bool(citations and is_all_cited)
