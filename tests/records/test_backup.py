"""`cag backup` and `cag restore`, beside running servers."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing

import pytest
from sqlalchemy import create_engine

from cagserver.errors import CagError
from cagserver.records import tables, transactions
from cagserver.records.backup import restoring, saving
from cagserver.records.backup.restoring import restore
from cagserver.records.backup.saving import save
from cagserver.records.transactions import migrate, revision_of
from cagserver.state import State
from support.keys import bearer, entry, write_keys
from support.questions import answer, asked, everything, log, rate
from support.servers import eventually, run_cag

HOTEL = "What is the hotel limit?"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "cag.backup"


@pytest.fixture
def state(tmp_path):
    return State(tmp_path / ".cag")


@pytest.fixture
def server(serve, tmp_path, url):
    write_keys(tmp_path, entry("k", role="editor"))
    server = serve(database_url=url)
    upload(server, "pets.md", "Dogs are welcome.")
    rate(server, answer(server, HOTEL, "It is $180.", key="k"), key="k", comment="Too low")
    return server


def upload(server, name, text, key="k"):
    response = server.http.put(f"/v1/documents/uploads/{name}", content=text, headers=bearer(key))
    assert response.status_code == 200, response.text


def uploaded(server, name, key="k"):
    return server.http.get(f"/v1/documents/uploads/{name}", headers=bearer(key)).json().get("text")


def transact(server, work):
    return server.run(server.service.running().questions.records.transact(work))


def write_editors(folder, names):
    tables = [f"[tenants.{n}]\nkb = 'kb'\nkeys = [{entry(n, role='editor')}]" for n in names]
    (folder / "cag.toml").write_text("\n".join(tables))


def test_the_commands_move_everything_to_a_new_box_and_the_other_database(
    server, serve, tmp_path, url, file, postgres
):
    def cag(url, *args):
        done = run_cag(tmp_path, *args, env={"CAG_DATABASE_URL": url or ""})
        assert done.returncode == 0, done.stderr
        return done.stdout

    before, key = log(server), server.admin_key
    assert "Saved 1 upload and 1 question" in cag(url, "backup", file)
    assert file.stat().st_mode & 0o777 == 0o600 and not [*tmp_path.glob(".cag-backup*")]
    server.stop()
    other = None if url else postgres.new_database()
    assert "Restored 1 upload and 1 question" in cag(other, "restore", file, "--state-dir", "new")
    moved = serve(database_url=other, state_dir=tmp_path / "new")
    eventually(lambda: uploaded(moved, "pets.md") == "Dogs are welcome.")
    assert (log(moved), moved.admin_key) == (before, key)


def test_a_restore_beside_the_server_loses_nothing_newer(server, state, url, file):
    upload(server, "cars.md", "Park outside.")
    save(file, state, url)
    server.http.delete("/v1/documents/uploads/cars.md", headers=bearer("k"))
    upload(server, "pets.md", "Cats only.")
    answer(server, "Newer?", key="k")
    state.admin_key_file.write_text("a-new-key")
    done = restore(file, state, url, ["default"], overwrite=False)
    assert (done.uploads, done.kept_uploads) == (["default/cars.md"], ["default/pets.md"])
    eventually(lambda: uploaded(server, "cars.md") == "Park outside.")
    assert (uploaded(server, "pets.md"), asked(server)) == ("Cats only.", ["Newer?", HOTEL])
    assert restore(file, state, url, ["default"], overwrite=True).uploads == ["default/pets.md"]
    eventually(lambda: uploaded(server, "pets.md") == "Dogs are welcome.")
    assert state.admin_key() == "a-new-key"


def test_a_restore_repeats_no_purge_on_newer_questions(server, state, url, file, serve):
    server.admin("purge", {})
    save(file, state, url)
    answer(server, "Newer?", key="k")
    log(server)
    server.stop()
    restore(file, state, url, ["default"], overwrite=False)
    server = serve(database_url=url)
    server.run(server.service.running().eraser.retry())
    assert asked(server) == ["Newer?"]


def test_a_restore_after_an_upload_leaves_answers_to_be_carried_over(server, state, url, file):
    outdated = server.service.running().questions.outdated
    log(server)
    save(file, state, url)
    upload(server, "cars.md", "Park outside.")
    server.run(outdated.erase("default"))
    restore(file, state, url, ["default"], overwrite=False)
    server.run(outdated.erase("default"))
    assert [entry["answer"] for entry in log(server)] == ["It is $180."]


def test_a_restore_revives_no_purged_question_or_removed_tenant(serve, tmp_path, state, url, file):
    write_editors(tmp_path, "abc")
    server = serve(database_url=url)
    for name in "abc":
        upload(server, "x.md", f"File of {name}.", name)
        for question in (f"Secret of {name}?", f"Other of {name}?"):
            answer(server, question, key=name)
    log(server)
    save(file, state, url)
    server.admin("purge", {"tenant": "a", "question": "Secret of a?"})
    write_editors(tmp_path, "a")
    server.reload()
    for name in "bc":
        server.admin("purge", {"tenant": name})
    write_editors(tmp_path, "ab")  # another customer takes the name
    server.reload()
    done = restore(file, state, url, "ab", overwrite=True)
    assert (done.questions, done.uploads, done.unknown_tenants) == (0, [], ["c"])
    assert not [text for text in ("Secret", " of b", " of c") if text in everything(server)]
    with pytest.raises(CagError, match=r"none of its tenants \(a, b, c\)"):
        restore(file, state, url, ["default"], overwrite=False)


def test_a_restored_answer_goes_if_its_document_has(server, state, url, file, kb):
    save(file, state, url)
    (kb / "travel.md").unlink()
    server.reload()
    transact(
        server, lambda it: [it.execute(t.delete()) for t in (tables.replies, tables.exchanges)]
    )
    assert restore(file, state, url, None, overwrite=False).questions == 1
    eventually(lambda: "$180" not in everything(server))
    assert asked(server) == [HOTEL]


@pytest.mark.parametrize("url", [None])
def test_a_restored_answer_waits_for_its_upload(server, state, file):
    outdated = server.service.running().questions.outdated
    save(file, state, None)
    server.http.delete("/v1/documents/uploads/pets.md", headers=bearer("k"))
    transact(
        server, lambda it: [it.execute(t.delete()) for t in (tables.replies, tables.exchanges)]
    )
    (loader,) = server.service.running().loaders
    server.run(loader.lock.acquire())
    restore(file, state, None, None, overwrite=False)
    server.run(outdated.erase("default"))
    assert uploaded(server, "pets.md") is None

    async def let_it_load():
        loader.lock.release()

    server.run(let_it_load())
    server.reload()
    server.run(outdated.erase("default"))
    assert [entry["answer"] for entry in log(server)] == ["It is $180."]


def test_a_restore_removes_no_tenant_that_has_returned(serve, tmp_path, state, file):
    write_editors(tmp_path, "ab")
    server = serve()
    upload(server, "x.md", "File of b.", "b")
    write_editors(tmp_path, "a")
    server.reload()
    save(file, state, None)
    write_editors(tmp_path, "ab")
    server.reload()
    (config := tmp_path / "cag.toml").write_text(config.read_text()[:-1] + f", {entry('new')}]")
    server.reload()
    restore(file, state, None, "ab", overwrite=False)
    server.reload()
    assert uploaded(server, "x.md", "b") == "File of b."


def test_a_restore_that_fails_half_way_changes_nothing(server, state, url, file, monkeypatch):
    save(file, state, url)
    upload(server, "pets.md", "Cats only.")
    copy_rows = restoring.copy_rows

    def copy_all_but_uploads(source, target, table):
        if table is tables.uploads:
            raise sqlite3.OperationalError("the disk is full")
        return copy_rows(source, target, table)

    transact(server, lambda it: it.execute(tables.replies.delete()))
    monkeypatch.setattr(restoring, "copy_rows", copy_all_but_uploads)
    with pytest.raises(CagError, match=r"disk is full\. Nothing was changed"):
        restore(file, state, url, None, overwrite=True)
    assert "Cats only." in everything(server) and log(server) == []


def test_a_backup_from_postgresql_is_of_one_moment(serve, state, file, postgres, monkeypatch):
    url, copy_rows = postgres.new_database(), saving.copy_rows
    server = serve(database_url=url)
    rate(server, answer(server, HOTEL))

    def copy_while_people_ask(source, target, table):
        rate(server, answer(server, f"And {table.name}?"))
        return copy_rows(source, target, table)

    monkeypatch.setattr(saving, "copy_rows", copy_while_people_ask)
    assert save(file, state, url).questions == 1


@pytest.fixture
def a_later_schema(tmp_path, monkeypatch):
    folder = shutil.copytree(transactions._MIGRATIONS, tmp_path / "migrations")
    latest = transactions._revisions()[0]
    (folder / "versions" / "v9000_later.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9000', {latest!r}\n"
        "def upgrade(): op.execute(\"UPDATE pending_erasures SET place = 'later ' || place\")"
    )
    monkeypatch.setattr(transactions, "_MIGRATIONS", folder)
    monkeypatch.setattr(transactions, "_revisions", transactions._revisions.__wrapped__)


def test_an_older_schema_is_saved_as_it_is_and_migrated_on_restoring(
    tmp_path, state, url, file, a_later_schema
):
    state.folder.mkdir()
    address = (url or f"sqlite:///{state.folder}/records.sqlite").replace("sql:", "sql+psycopg:")
    engine = create_engine(address)
    with engine.begin() as connection:
        migrate(connection, "0001")
        row = {"server": "old", "id": "1", "tenant": "a", "place": "answers", "detail": "v"}
        connection.execute(tables.pending_erasures.insert(), row)
    save(file, state, url)
    with engine.connect() as connection:
        assert revision_of(connection) == "0001"
    engine.dispose()
    restore(file, State(tmp_path / "new"), None, None, overwrite=False)
    with closing(sqlite3.connect(tmp_path / "new" / "records.sqlite")) as new:
        assert new.execute("SELECT server, place FROM pending_erasures").fetchall() == [
            ("", "later answers")
        ]


@pytest.mark.parametrize("url", [None])
def test_damage_on_either_side_costs_no_good_copy(server, state, file, tmp_path):
    server.stop()
    with pytest.raises(CagError, match="is no backup"):
        save(tmp_path / "cag.toml", state, None)
    with pytest.raises(CagError, match="no records in"):
        save(file, State(tmp_path / "elsewhere"), None)
    save(file, state, None)
    good, database = file.read_bytes(), state.folder / "records.sqlite"
    database.write_bytes(damaged := database.read_bytes()[:-5000])
    with pytest.raises(CagError, match="damaged"):
        save(file, state, None)
    assert file.read_bytes() == good

    bad, middle = tmp_path / "bad", len(good) // 2
    for content in (b"", good[:middle], good[:middle] + b"!" * 50 + good[middle + 50 :]):
        bad.write_bytes(content)
        with pytest.raises(CagError, match="is damaged, or"):
            restore(bad, state, None, None, overwrite=False)
    with zipfile.ZipFile(bad, "w") as newer:
        newer.writestr("cag-backup.json", json.dumps({"format": 2}))
    with pytest.raises(CagError, match="newer cagserver"):
        restore(bad, state, None, None, overwrite=False)
    assert database.read_bytes() == damaged

    done = restore(file, state, None, None, overwrite=False)
    assert (done.questions, done.uploads) == (1, ["default/pets.md"])
    assert (state.folder / done.damaged_file).read_bytes() == damaged


def test_a_restore_signs_nobody_in(serve, state, file, url):
    server = serve(database_url=url)
    row = {"id": "hash", "person": "p", "name": "Ann", "grants": "[]", "expires": 4e9}
    transact(server, lambda it: it.execute(tables.sessions.insert(), row))
    save(file, state, url)
    with zipfile.ZipFile(file) as archive:
        assert b"Ann" not in archive.read("records.sqlite")
    assert "Ann" in everything(server)
    transact(server, lambda it: it.execute(tables.sessions.delete()))
    restore(file, state, url, None, overwrite=False)
    assert "Ann" not in everything(server)
