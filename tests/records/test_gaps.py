"""Gaps and corrections, with the real embedder and checker, and scripted answers."""

import re
import threading

import numpy as np
import pytest

from cagserver.app.questions import grouping
from cagserver.app.questions.grouping import group
from cagserver.errors import Unavailable
from cagserver.models.embedding import Embedder
from cagserver.records import tables
from cagserver.records.backup.restoring import restore
from cagserver.records.backup.saving import save
from support.keys import bearer, entry
from support.questions import answer, everything, gaps, log, rate
from support.scripted import pieces
from support.servers import InProcess, eventually, write_files

DOCUMENTS = {
    "travel.md": "# Travel\n\nThe hotel limit is $180 per night.",
    "leave.md": "# Leave\n\n## Vacation\n\nEmployees get 25 days of paid vacation per year.\n\n"
    "## Sickness\n\nEmployees get ten paid sick days per year.",
}
DOGS, DOGS_TOO = "Can I bring my dog to the office?", "Are dogs allowed in the office?"
PARKING, HOTEL = "Where do visitors park?", "What is the hotel limit?"
FACTS = {
    "dog": r"Dogs are welcome[^.]*\.",
    "park": r"Visitors park[^.]*\.",
    "hotel": r"The hotel limit is \$(?:200|180(?!.*\$200))[^.]*\.",
    "vacation": r"Employees get \d+ days[^.]*\.",
    "sick": r"Employees get \w+ paid sick[^.]*\.",
}


def reader(call):
    """Says the sentence that the prompt has on the question's topic."""
    question = "".join(re.findall(r"[^\n]*\?", call.own_text)[-1:]).lower()
    for topic, pattern in FACTS.items():
        if topic in question and (fact := re.search(pattern, call.prompt, re.S)):
            return pieces(fact[0])
    return pieces("The budget is $9,000." if "budget" in question else "I don't know.")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaps")
    write_files(folder / "kb", DOCUMENTS)
    keys = {
        name: [entry(name, role="editor"), entry(f"{name}-site", role="public")] for name in "ab"
    }
    sections = [f"[tenants.{n}]\nkb = 'kb'\nkeys = [{', '.join(keys[n])}]" for n in keys]
    (folder / "cag.toml").write_text("\n".join(sections))
    server = InProcess(folder, grounding="on")
    server.engine.script = reader
    yield server
    server.stop()


@pytest.fixture
def server(running):
    yield running
    for file in (running.folder / "kb").iterdir():
        file.unlink()
    write_files(running.folder / "kb", DOCUMENTS)
    running.admin("purge", {})
    running.reload()


def post(server, route, key="a", **body):
    return server.http.post(f"/v1/{route}", json=body, headers=bearer(key))


def test_gaps_are_grouped_by_meaning_and_ranked_within_each_tenant(server):
    for question in (DOGS, DOGS_TOO, DOGS, PARKING, PARKING, HOTEL, "Thanks!"):
        answer(server, question, key="a")
    rate(server, answer(server, DOGS_TOO, key="a-site"), key="a-site")
    answer(server, DOGS, key="a")
    answer(server, "What is the party budget?", key="b")
    answer(server, DOGS, key="b")
    first, *_ = found = server.admin("gaps").json()["gaps"]
    assert [
        (gap["tenant"], gap["question"], gap["count"], gap["unsupported"]) for gap in found
    ] == [
        ("a", DOGS, 5, 0),
        ("a", PARKING, 2, 0),
        ("b", DOGS, 1, 0),
        ("b", "What is the party budget?", 1, 1),
    ]
    assert (first["declined"], first["rated_down"]) == (4, 1)
    assert first["wordings"] == [{"question": DOGS, "count": 3}, {"question": DOGS_TOO, "count": 2}]
    assert server.http.get("/v1/gaps", headers=bearer("b")).json()["gaps"] == found[2:]
    shown = server.cag("gaps", "--tenant", "a", "--limit", "1").stdout
    assert shown.split("\n")[1].split() == ["5", "4", "0", "1", "a", *DOGS.split()]

    assert post(server, "gaps/dismiss", ids=first["ids"]).status_code == 200
    assert (gaps(server, "tenant=a"), len(gaps(server, "tenant=b"))) == ([(PARKING, 2)], 2)
    answer(server, DOGS, key="a")
    assert gaps(server, "tenant=a") == [(PARKING, 2), (DOGS, 1)]


def test_a_changed_rating_changes_the_gap(server):
    good, declined = answer(server, HOTEL, key="a"), answer(server, DOGS, key="a")
    for id in (good, good, declined):
        rate(server, id, key="a")
    assert sorted(gaps(server)) == [(DOGS, 1), (HOTEL, 1)]
    for id in (good, declined):
        rate(server, id, "up", key="a")
    (gap,) = server.admin("gaps").json()["gaps"]
    assert (gap["question"], gap["declined"], gap["rated_down"]) == (DOGS, 1, 0)


def test_a_reload_closes_what_the_documents_now_answer_and_nothing_else(server):
    answer(server, DOGS, key="a")
    for _ in range(2):  # so that they are asked again before the dog is
        answer(server, PARKING, key="a")
        rate(server, answer(server, HOTEL, key="a"), key="a")
    write_files(server.folder / "kb", {"pets.md": "# Pets\n\nDogs are welcome in the office."})
    server.reload()
    eventually(lambda: sorted(gaps(server)) == [(HOTEL, 2), (PARKING, 2)], 120)
    write_files(server.folder / "kb", {"travel.md": "The hotel limit is $200 per night."})
    server.reload()
    eventually(lambda: gaps(server) == [(PARKING, 2)], 120)
    assert len(log(server)) == 5
    assert server.cache(DOGS, key="a") == "miss"


def test_a_supported_answer_lasts_as_long_as_its_passages(server):
    for question in (HOTEL, "How much vacation do I get?", "How many sick days?"):
        answer(server, question, key="a")
    assert {each["verdict"] for each in log(server)} == {"supported"}
    (server.folder / "kb" / "travel.md").unlink()
    write_files(server.folder / "kb", {"leave.md": DOCUMENTS["leave.md"].replace("ten", "nine")})
    server.reload()
    assert [(each["answer"], each["sources"]) for each in log(server)] == [
        (None, []),
        ("Employees get 25 days of paid vacation per year.", ["leave.md"]),
        (None, []),
    ]
    assert not re.search(r"\$180|travel\.md|ten paid", everything(server))


def test_a_correction_is_an_upload_that_is_cited_replaced_and_deleted(server):
    answer(server, DOGS, key="a")
    answer(server, DOGS_TOO, key="a")
    (gap,) = server.admin("gaps").json()["gaps"]
    question = f"{DOGS}\n<!-- ../x"
    assert post(server, "corrections", question=question, answer=" ").status_code == 400
    for words in ("on Mondays", "on Fridays"):
        text = f"Dogs are welcome in the office {words}."
        saved = post(
            server, "corrections", question=question, answer=text, closes=gap["ids"]
        ).json()
        reply = server.ask(DOGS, key="a").json()
        assert reply["choices"][0]["message"]["content"] == text
        assert [source["path"] for source in reply["cag"]["sources"]] == [saved["path"]]
    assert saved["replaced"] and gaps(server) == []
    assert "welcome" not in server.text(DOGS, key="b")
    assert server.http.delete(f"/v1/documents/{saved['path']}", headers=bearer("a")).is_success
    assert "welcome" not in everything(server)


def test_a_restore_brings_back_an_erased_answer_with_its_upload(server, tmp_path):
    def answers():
        server.run(server.service.running().questions.outdated.erase("a"))
        return [each["answer"] for each in log(server, "search=dog")]

    text, route = "Dogs are welcome in the office.", "/v1/documents/uploads/pets.md"
    server.http.put(route, content=text, headers=bearer("a"))
    answer(server, DOGS, key="a")
    assert log(server)[0]["verdict"] == "supported"
    save(tmp_path / "backup", server.service.state, None)
    server.http.delete(route, headers=bearer("a"))
    assert answers() == [None]
    restore(tmp_path / "backup", server.service.state, None, "ab", overwrite=False)
    server.reload()
    assert answers() == [text]
    server.http.delete(route, headers=bearer("a"))
    assert answers() == [None]


def test_a_supported_answer_outlasts_an_outage_of_its_folder(server):
    answer(server, HOTEL, key="a")
    away = (kb := server.folder / "kb").rename(server.folder / "away")
    server.admin("reload", {})
    server.run(server.service.running().questions.outdated.erase("a"))
    away.rename(kb)
    assert [(each["verdict"], each["sources"]) for each in log(server)] == [
        ("supported", ["travel.md"])
    ]


def test_the_model_is_needed_only_for_new_questions(server, monkeypatch):
    def sizes():
        found = server.admin("gaps").json()
        return sorted(len(gap["ids"]) for gap in found["gaps"]), found["ungrouped"]

    def fail(*_):
        raise Unavailable("There is no model.")

    for question in (DOGS, "宠物狗狗能带吗", "访客停车怎么办"):
        rate(server, answer(server, question, key="a"), key="a")
    assert sizes() == ([1, 1, 1], 0)
    answer(server, DOGS_TOO, key="a")
    go_on, reads_whole = threading.Event(), Embedder.reads_whole
    monkeypatch.setattr(Embedder, "reads_whole", fail)
    assert sizes() == ([1, 1, 1, 1], 0)

    monkeypatch.setattr(grouping, "_SHORT_LIST", 3)
    monkeypatch.setattr(Embedder, "reads_whole", lambda *it: go_on.wait(60) and reads_whole(*it))
    assert sizes() == ([1, 1, 1, 1], 1)
    go_on.set()
    eventually(lambda: sizes() == ([1, 1, 2], 0))
    monkeypatch.setattr(Embedder, "reads_whole", fail)
    assert sizes() == ([1, 1, 2], 0)

    server.admin("purge", {"question": DOGS})
    transact = server.service.running().questions.records.transact
    for table in (tables.gap_vectors, tables.signatures):
        assert len(server.run(transact(lambda it, t=table: it.execute(t.select()).all()))) == 3


@pytest.mark.parametrize("seed", range(5))
def test_each_question_is_in_one_group_and_close_to_its_leader(seed):
    vectors = np.random.default_rng(seed).normal(size=(200, 4)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    groups = group(vectors, 0.8)
    assert sorted(row for members in groups for row in members) == list(range(200))
    assert all((vectors[members] @ vectors[members[0]]).min() > 0.799 for members in groups)
    leaders = vectors[[members[0] for members in groups]]
    assert np.triu(leaders @ leaders.T, 1).max() < 0.801
