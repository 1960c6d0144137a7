import json
import time

import pytest

from cagserver.cache.key import Key, question_digest
from cagserver.cache.popularity import Popularity
from cagserver.cache.stores.protocol import Record
from cagserver.cache.stores.sqlite import SqliteStore
from cagserver.prompt import Message, ToolCall
from cagserver.prompt.question import Question


@pytest.fixture
async def store(tmp_path):
    store = SqliteStore(tmp_path, 1000)
    yield store
    await store.close()


def note(popularity, question):
    popularity.note(Key.of("a", "corpus", "serving", question), question, 60)


def with_a_call(id):
    call = Message("assistant", "", calls=(ToolCall(id, "lookup", "{}"),))
    after = (call, Message("tool", "25", "lookup", call_id=id))
    return Question("How long is leave?", (Message("system", "Be brief."),), after, speaker="ann")


async def test_a_request_comes_back_with_its_types_unless_it_is_long(store):
    popularity = Popularity(store)
    note(popularity, with_a_call("c1"))
    note(popularity, with_a_call("c" * 20_000))
    [(question, _)] = await popularity.top_requests("a", 5)
    assert repr(question) == repr(with_a_call("c1"))


async def test_what_0_2_0_stored_is_left_out_and_takes_no_place(store):
    def old(text):
        question = {"text": text, "before": [["assistant", "Tool call: lookup({})"]], "after": []}
        value = json.dumps({"question": question, "scope": "c:s:r"}).encode()
        key = f"{'0' * 32}:{question_digest(text)}"
        return Record("a", "asked", key, value, time.time() + 60, time.monotonic(), 9)

    await store.put([old(f"Tool result: {number}") for number in range(10)])
    popularity, typed = Popularity(store), Question("Tool result: 1")
    note(popularity, typed)
    assert await popularity.top_requests("a", 1) == [(typed, 1)]
    assert await popularity.top_questions("a", 5) == [(typed.text, 1)]
