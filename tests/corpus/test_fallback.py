"""After a load that is refused or fails, no text answers that is known to be outdated."""

import random
import re
import shutil

import pytest

from cagserver.corpus import fallback
from support.keys import entry, write_keys
from support.scripted import ScriptedEngine, quoting
from support.servers import eventually, write_files

LONG = "".join(f"Rule {number} is about parking space {number}.\n\n" for number in range(300))
FACTS = r"\d+ days|\$\d+"


@pytest.fixture
def start(serve):
    def start(**settings):
        engine = ScriptedEngine(window=2048)
        engine.script = quoting(FACTS)
        return serve(engine=engine, **settings)

    return start


def facts(server, **more):
    return sorted(re.findall(FACTS, server.text("Vacation days and hotel limit?", **more)))


def left_out(server):
    files = server.admin("library?tenant=default").json()["documents"]
    return {file["path"]: file["reason"] for file in files if file["fate"] == "left_out"}


def refused(server):
    reply = server.admin("reload", {})
    assert reply.status_code == 409
    return reply.json()["tenants"][0]


def test_full_mode_takes_every_change_that_fits(start, kb):
    server = start(mode="full")
    assert facts(server) == ["$180", "25 days"]
    write_files(kb, {"parking.md": LONG, "leave.md": "Now 30 days.", "meals.md": "Meals: $60."})
    report = refused(server)
    assert (report["added"], report["changed"]) == (["meals.md"], ["leave.md"])
    assert facts(server) == ["$180", "$60", "30 days"]
    assert left_out(server) == {"parking.md": fallback.NO_ROOM}
    (kb / "parking.md").unlink()
    assert (server.reload()["failed"], server.status()["warnings"]) == ([], [])


def test_an_edit_that_does_not_fit_takes_its_old_text_out(start, kb):
    server = start(mode="full")
    (kb / "leave.md").write_text(f"Now 30 days. {LONG}")
    assert refused(server)["removed"] == []
    assert (facts(server), left_out(server)) == (["$180"], {"leave.md": fallback.OUTGROWN})
    assert server.engine.erased
    (kb / "travel.md").write_text(LONG)
    refused(server)
    assert (server.ask("?").status_code, set(left_out(server))) == (503, {"leave.md", "travel.md"})


def test_a_refused_mode_holds_back_no_edit(start, kb, tmp_path):
    (kb / "parking.md").write_text(LONG)
    server = start()
    write_files(tmp_path, {"cag.toml": 'mode = "full"', "kb/leave.md": "Vacation: 30 days."})
    assert refused(server)["mode"] == "retrieval"
    assert "30 days" in facts(server) and left_out(server) == {}


def test_whatever_is_served_is_as_it_stands_in_the_folder(start, kb):
    server, chance, refusals = start(mode="full"), random.Random(3), 0
    for step in range(30):
        for name in chance.sample("abcdef", 2):
            if size := chance.choice([0, 5, 300, 700, 2500]):
                (kb / f"{name}.md").write_text(f"Step {step}." + " word" * size)
            else:
                (kb / f"{name}.md").unlink(missing_ok=True)
        refusals += server.admin("reload", {}).status_code == 409
        (loader,) = server.service.running().loaders
        served = {document.path: document.text for document in loader.corpus.documents}
        present = {file.name: file.read_text() for file in kb.iterdir()}
        assert all(present[path].strip() == text.strip() for path, text in served.items())
        assert present.keys() - served.keys() == left_out(server).keys()
        assert loader.edition.placement.mode == "full" and "leave.md" in served
    assert 5 < refusals < 30


def test_past_max_files_an_edited_or_excluded_document_stops_answering(start, kb, tmp_path):
    (kb / "meals.md").write_text("Meals: $60.")
    server = start(max_files=4)
    write_files(kb, {f"more/{number}.md": "$1" for number in range(5)})
    refused(server)
    assert facts(server) == ["$180", "$60", "25 days"]
    (kb / "leave.md").write_text("Now 30 days.")
    server.mend()
    assert (facts(server), left_out(server)) == (["$180", "$60"], {"leave.md": fallback.OUTDATED})
    (tmp_path / "cag.toml").write_text('exclude = ["meals.md"]')
    refused(server)
    assert facts(server) == ["$180"]
    shutil.rmtree(kb / "more")
    server.reload()
    assert facts(server) == ["$180", "30 days"]


def test_a_link_that_was_swapped_to_too_many_files_ends_the_old_folder(start, kb, tmp_path):
    (tmp_path / "current").symlink_to(kb)
    server = start(kb=tmp_path / "current", max_files=2)
    (tmp_path / "next").symlink_to(write_files(tmp_path / "v2", {f"{n}.md": "$1" for n in "abc"}))
    (tmp_path / "next").replace(tmp_path / "current")
    refused(server)
    assert server.ask("?").status_code == 503


def test_only_the_folder_that_is_missing_has_a_grace_period(start, kb, tmp_path):
    share = write_files(tmp_path / "share", {"meals.md": "Meals: $60."})
    write_files(kb, {"taxi.md": "Taxi: $20."})
    server = start(kb=[kb, share], watch=True, settle_seconds=0.1)
    shutil.rmtree(share)
    eventually(lambda: server.status()["warnings"])
    (kb / "travel.md").unlink()
    (kb / "leave.md").write_text("Now 30 days.")
    server.mend()
    assert facts(server) == ["$20", "$60"]


def test_a_file_that_waits_for_room_keeps_no_upload_out(start, kb, tmp_path):
    write_keys(tmp_path, entry("key-e", role="editor"))
    server = start(mode="full")
    (kb / "parking.md").write_text(LONG)
    refused(server)
    for text, status in [("Zoo: $99.", 200), (LONG, 409)]:
        headers = {"Authorization": "Bearer key-e"}
        reply = server.http.put("/v1/documents/uploads/zoo.md", content=text, headers=headers)
        assert (reply.status_code, "$99" in facts(server, key="key-e")) == (status, True)
