import pytest

from cagserver.cache.key import Key
from cagserver.cache.popularity import Popularity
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
