import json
import random
import threading

import pytest

from cagserver.api.mcp import paging
from cagserver.documents.corpus import Document
from cagserver.errors import Overloaded
from cagserver.models.embedding import DEFAULT_EMBEDDER
from cagserver.retrieval import Index
from support.agents import call, post
from support.keys import bearer
from support.model import load_tokenizer
from support.scripted import pieces
from support.servers import eventually, write_files

HOTEL = "The hotel limit is $180 per night."


def ask(server, question, says=HOTEL, **more):
    server.engine.script = lambda call: pieces(says)
    return call(server, "ask", **{"key": "staff"} | more, question=question)


def test_a_supported_answer_is_cited_in_a_few_dozen_tokens(server):
    result = ask(server, "What is the hotel limit?")
    source = {"path": "travel.md", "heading": "Travel", "start": 10}
    assert result == {"verdict": "supported", "answer": HOTEL, "sources": [source]}
    assert len(load_tokenizer().encode(json.dumps(result, separators=(",", ":")))) < 50
    [quoted] = ask(server, "What is the hotel limit?", quotes=True)["sources"]
    assert quoted == source | {"quotes": [HOTEL]}


def test_an_answer_that_is_backed_in_part_has_a_warning_and_no_sources(server):
    question, says = "How much may a hotel cost?", f"{HOTEL} Breakfast may cost $45."
    result = ask(server, question, says, quotes=True)
    assert server.ask(question, key="staff").json()["cag"]["sources"]
    assert list(result)[:2] == ["verdict", "warning"]
    assert (result["verdict"], result["sources"]) == ("unsupported", [])
    assert "do not back" in result["warning"]


def test_other_verdicts(server):
    declined = ask(server, "What is the capital of Peru?", "Lima.")
    assert (declined["verdict"], declined["sources"]) == ("declined", [])
    assert "Lima" not in declined["answer"]
    assert "does not rest on the documents" in ask(server, "Hello!", "Hello.")["warning"]


def test_an_unchecked_answer_that_is_cut_off_says_both(serve):
    result = call(serve(max_tokens=2), "ask", question="What is the hotel limit?")
    assert (result["verdict"], result["answer"]) == ("unchecked", "This is")
    assert "not checked" in result["warning"] and "cut off" in result["warning"]


@pytest.mark.parametrize(
    ("failure", "shown"),
    [(Overloaded("The engine is full."), "The engine is full."), (KeyError("secret"), "Its log")],
)
def test_a_failure_gives_no_half_answer(server, failure, shown):
    server.engine.script = lambda call: ["The hotel ", failure]
    text = call(server, "ask", "staff", question="Which hotel fails?")
    assert shown in text and "hotel" not in text and "secret" not in text


def test_search_is_the_one_that_http_has(server):
    for given in ({"query": "hotel vacation"}, {"query": "hotel vacation", "path": "hr/"}):
        theirs = server.http.post("/v1/search", json=given, headers=bearer("staff")).json()
        ours = call(server, "search", "staff", **given)["passages"]
        shown = ("path", "heading", "start", "score", "text")
        assert ours == [{name: each[name] for name in shown} for each in theirs["passages"]]
    assert [each["path"] for each in ours] == ["hr/leave.md"]
    [short] = call(server, "search", "staff", query="part 7", max_tokens=30)["passages"]
    assert "Part 7 costs" in short["text"] and "Part 20" not in short["text"]


def test_nonsense_finds_nothing_before_and_after_the_vectors_arrive(
    serve, pytestconfig, monkeypatch
):
    may_embed, with_vectors = threading.Event(), Index.with_vectors
    monkeypatch.setattr(Index, "with_vectors", lambda *a: may_embed.wait(60) and with_vectors(*a))
    server = serve(kb=pytestconfig.rootpath / "kb", embedder=DEFAULT_EMBEDDER, mode="retrieval")
    [loader] = server.service.running().loaders

    def counts(query):
        over_http = server.http.post("/v1/search", json={"query": query}).json()
        return [len(each["passages"]) for each in (over_http, call(server, "search", query=query))]

    try:
        assert loader.serving().index.kind == "bm25"
        assert counts("zxqv blorf") == [0, 0] and all(counts("hotel limit"))
    finally:
        may_embed.set()
    eventually(lambda: loader.serving().index.kind != "bm25", 120)
    assert counts("zxqv blorf") == [0, 0] and all(counts("hotel limit"))


def test_paging_through_a_reload_misses_nothing_and_mixes_nothing(serve, kb, monkeypatch):
    monkeypatch.setattr(paging, "DOCUMENTS_A_PAGE", 2)
    write_files(kb, {"a.md": "First.", "b.md": "Second.", "z.md": "One line.\nAnother line."})
    server = serve()
    first = call(server, "list_documents")
    assert (first["total"], [each["path"] for each in first["documents"]]) == (5, ["a.md", "b.md"])
    part = call(server, "read_document", path="z.md", max_characters=15)
    assert part["text"] == "One line.\n"
    go_on = {"path": "z.md", "cursor": part["next_cursor"]}

    (kb / "a.md").unlink()
    server.reload()
    second = post(server, "resources/list", cursor=first["next_cursor"]).json()["result"]
    assert [each["name"] for each in second["resources"]] == ["leave.md", "travel.md"]
    last = call(server, "list_documents", cursor=second["nextCursor"])
    assert [each["path"] for each in last["documents"]] == ["z.md"] and "next_cursor" not in last
    rest = call(server, "read_document", **go_on)
    assert rest["text"].strip() == "Another line." and "next_cursor" not in rest

    (kb / "z.md").write_text("A new line.\nAnother line.")
    server.reload()
    assert "has changed" in call(server, "read_document", **go_on)


def test_a_document_that_may_be_misread_says_so(serve, kb):
    (kb / "damaged.txt").write_bytes("The café takes €40.".encode("cp1252"))
    (kb / "broken.md").write_bytes(bytes(range(256)))
    server = serve()
    reasons = {f["path"]: f["reason"] for f in server.http.get("/v1/documents").json()["documents"]}
    damaged, *others = call(server, "list_documents")["documents"]
    assert damaged["warning"] == reasons["damaged.txt"]
    assert call(server, "read_document", path="damaged.txt")["warning"] == damaged["warning"]
    assert [(d["path"], "warning" in d) for d in others] == [("leave.md", 0), ("travel.md", 0)]


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_of_a_text_are_the_text(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(["a", "1,200", "語", "😀", " ", "\n", "。"], k=rng.randrange(300)))
    document, most = Document("a.md", text), rng.randrange(1, 60)
    parts, cursor = [], ""
    while cursor is not None:
        start, end, cursor = paging.part_of_text(document, 0, most, cursor)
        parts.append(text[start:end])
    assert "".join(parts) == text
    assert all(most // 2 < len(part) <= most for part in parts[:-1])


@pytest.mark.parametrize(
    ("tool", "arguments", "named"),
    [
        ("ask", {}, "question: Field required"),
        ("ask", {"question": " \n"}, "question is empty"),
        ("ask", {"question": ["a"]}, "question: Input should be a valid string"),
        ("ask", {"question": "Why?", "path": "hr/"}, "This tool takes: question, quotes"),
        ("ask", {"question": "word " * 9000}, "tokens"),
        ("search", {"query": "hotel", "path": "[z-a]"}, "gitignore"),
        ("search", {"query": "hotel", "max_tokens": 0}, "max_tokens"),
        ("list_documents", {"cursor": "2"}, "not a cursor"),
        ("read_document", {"path": "travel.md", "cursor": "2"}, "not a cursor"),
        ("read_document", {"path": "travel.md", "start": 10**30}, "past the end"),
        ("read_document", {"path": "../other/pay.md"}, "No loaded document"),
        ("read_document", {"path": ".secret.md"}, "No loaded document"),
    ],
)
def test_a_bad_argument_tells_the_model_the_fix(server, tool, arguments, named):
    assert named in call(server, tool, "staff", **arguments)


def test_an_argument_that_is_null_or_empty_counts_as_left_out(server):
    assert call(server, "list_documents", "staff", path="", cursor=None)["total"] == 4
    assert call(server, "list_documents", "staff", path="hr/")["total"] == 2
