"""Opening, migrating, and every way that the database can let us down."""

import asyncio
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from cagserver.errors import CagError, Unavailable
from cagserver.records import database, tables, transactions
from cagserver.records.backends import SqliteBackend
from cagserver.records.database import Records
from cagserver.records.erasures import Erasure, PendingErasures
from support.postgres import PASSWORD

ONE, TWO = (Erasure(each, "acme", "answers", "") for each in "12")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / "records.sqlite"


def python(program, *arguments):
    return [sys.executable, "-c", program, *map(str, arguments)]


async def test_the_migrations_give_the_tables_that_the_code_declares(open_records, url):
    def differences(connection):
        options = {"version_table": tables.VERSION_TABLE, "compare_server_default": True}
        context = MigrationContext.configure(connection, opts=options)
        return compare_metadata(context, tables.metadata)

    assert await open_records(url).transact(differences) == []


async def test_a_failed_transaction_changes_nothing_and_quotes_no_value(open_records, url):
    def half(connection):
        row = {"server": "one", "id": "1", "tenant": "acme", "place": "", "detail": ""}
        for _ in range(2):
            connection.execute(tables.pending_erasures.insert(), row)

    records = open_records(url)
    with pytest.raises(Unavailable, match=r"(?i)unique") as failure:
        await records.transact(half)
    assert "acme" not in str(failure.value)
    assert await PendingErasures(records, "one").all() == []


async def test_a_failure_in_the_middle_of_reading_leaves_no_lock(open_records, url):
    def hold(connection):
        kept.append(rows := connection.execute(tables.pending_erasures.select()))
        raise ValueError(next(rows).id)

    pending, kept = PendingErasures(records := open_records(url), "one"), []
    await pending.add([ONE, TWO])
    with pytest.raises(Unavailable):
        await records.transact(hold)
    await pending.remove([ONE.id])
    assert await pending.all() == [TWO]


async def test_a_migration_that_fails_leaves_nothing_half_done(open_records, url, monkeypatch):
    def refuse(*_):
        raise OSError("the disk is full")

    pending = PendingErasures(open_records(url), "one")
    with monkeypatch.context() as patch:
        # The tables are made by then, and only the new version remains to be noted.
        patch.setattr("alembic.runtime.migration.HeadMaintainer.update_to_step", refuse)
        with pytest.raises(Unavailable, match="the disk is full"):
            await pending.all()
    assert await pending.all() == []


async def test_a_newer_schema_is_left_as_it_is_even_by_a_running_server(open_records, url):
    records = open_records(url)

    def pretend(connection):
        connection.exec_driver_sql(f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
        return connection.engine

    engine = await records.transact(pretend)
    for each in (records, open_records(url)):
        with pytest.raises(Unavailable, match=r"newer cagserver .* 9999"):
            await PendingErasures(each, "one").add([ONE])
    with engine.connect() as connection:
        assert (
            connection.exec_driver_sql(f"SELECT * FROM {tables.VERSION_TABLE}").scalar() == "9999"
        )
        assert connection.execute(tables.pending_erasures.select()).all() == []
    engine.dispose()


async def test_it_needs_none_of_asyncios_threads(open_records, url):
    unusable = ThreadPoolExecutor()
    unusable.shutdown()
    asyncio.get_running_loop().set_default_executor(unusable)
    assert await PendingErasures(open_records(url), "one").all() == []


async def test_a_task_that_is_cancelled_as_its_transaction_ends_does_end(open_records):
    records, loop = open_records(), asyncio.get_running_loop()
    await records.transact(id)
    task = asyncio.create_task(records.transact(id))
    await asyncio.sleep(0)
    time.sleep(0.3)  # the outcome now waits for the loop, ahead of the cancellation
    loop.call_soon(task.cancel)
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_slow_opening_is_no_outage(open_records, monkeypatch):
    await open_records().transact(id)
    monkeypatch.setattr(database, "DEADLINE_SECONDS", 1)
    monkeypatch.setattr(SqliteBackend, "check_integrity", lambda *_: time.sleep(2.1))
    assert await PendingErasures(open_records(), "one").all() == []


async def test_use_after_closing_fails_at_once(open_records):
    records = open_records()
    await records.close()
    with pytest.raises(Unavailable, match="stopping"):
        await PendingErasures(records, "one").all()


def test_nothing_is_loaded_or_made_before_it_is_needed(file):
    program = """
import asyncio, pathlib, sys
def show():
    print(*sorted({"alembic", "psycopg", "sqlalchemy"} & set(sys.modules)))
import cagserver.cli
show()
from cagserver.records.backends import SqliteBackend
from cagserver.records.database import Records
records = Records(None, folder := pathlib.Path(sys.argv[1]))
print(folder.exists())
asyncio.run(records.transact(id))
show()
"""
    for expected in ("\nFalse\nalembic sqlalchemy\n", "\nTrue\nsqlalchemy\n"):
        assert subprocess.check_output(python(program, file.parent), text=True) == expected


def test_each_migration_has_its_revision_in_its_name():
    scripts = ScriptDirectory(transactions._MIGRATIONS).walk_revisions()
    assert [each.revision for each in scripts] == transactions._revisions()


async def test_the_file_is_private_and_comes_back_with_a_deleted_folder(open_records, file):
    pending = PendingErasures(open_records(), "one")
    await pending.add([ONE])
    shutil.rmtree(file.parent)
    await pending.add([TWO])
    assert await PendingErasures(open_records(), "one").all() == [TWO]
    assert [each.stat().st_mode & 0o777 for each in (file.parent, file)] == [0o700, 0o600]


async def test_a_folder_that_cannot_be_written_is_tried_again(open_records, file):
    file.parent.touch()  # a file in its place stops root too
    pending = PendingErasures(open_records(), "one")
    with pytest.raises(Unavailable, match=r"records\.sqlite: .*File exists"):
        await pending.add([ONE])
    file.parent.unlink()
    await pending.add([ONE])
    assert await pending.all() == [ONE]


@pytest.mark.parametrize(
    "damage",
    [
        lambda sound: b"not SQLite" + sound[10:],
        lambda sound: sound[:-4096],
        lambda sound: sound.replace(b"CREATE TABLE", b"CREATE T\xd1BLE"),
        lambda sound: sound.replace(b"tenant TEXT", b"tenxnt TEXT"),
        lambda sound: sound.replace(b"one1", b"onx1", 1),
    ],
    ids=["header", "cut short", "schema", "column", "row against its index"],
)
async def test_a_damaged_file_is_kept_as_it_is_until_it_is_restored(open_records, file, damage):
    await PendingErasures(open_records(), "one").add([ONE])
    sound = file.read_bytes()
    file.write_bytes(damage(sound))
    pending = PendingErasures(open_records(), "one")
    with pytest.raises(Unavailable, match=r"records\.sqlite: .*(damaged|no column named)"):
        await pending.add([TWO])
    assert file.read_bytes() == damage(sound)
    file.write_bytes(sound)
    assert await pending.all() == [ONE]


async def test_a_locked_file_is_named_as_the_cause(open_records, file):
    pending = PendingErasures(open_records(), "one")
    await pending.add([ONE])
    with closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(Unavailable, match="locked"):
            await pending.add([TWO])
    assert await pending.all() == [ONE]


def test_servers_may_migrate_at_the_same_moment(url, file):
    program = """
import asyncio, pathlib, sys
import cagserver.records.transactions
from cagserver.records.erasures import Erasure, PendingErasures, Records
records = Records(sys.argv[1] or None, pathlib.Path(sys.argv[2]))
print(flush=True)
sys.stdin.read()
asyncio.run(PendingErasures(records, "one").add([Erasure("1", "acme", "answers", "")]))
"""
    command, pipes = python(program, url or "", file.parent), subprocess.PIPE
    servers = [subprocess.Popen(command, stdin=pipes, stdout=pipes) for _ in range(3)]
    for server in servers:
        with server.stdout:
            server.stdout.readline()
    for server in servers:
        server.stdin.close()
    assert [server.wait() for server in servers] == [0, 0, 0]


async def test_another_programs_migrations_may_share_the_database(open_records, postgres):
    url = postgres.new_database()
    with psycopg.connect(url) as other:
        other.execute("CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    names = await open_records(url).transact(lambda it: inspect(it).get_table_names())
    assert {"alembic_version", "pending_erasures"} <= set(names)


async def test_it_works_again_after_an_outage_and_straight_after_a_restart(open_records, postgres):
    pending = PendingErasures(open_records(postgres.new_database()), "one")
    await pending.add([ONE])
    postgres.stop()
    try:
        with pytest.raises(Unavailable, match="refused"):
            await pending.add([TWO])
    finally:
        postgres.start()
    await pending.add([TWO])
    postgres.stop()
    postgres.start()
    assert await pending.all() == [ONE, TWO]


async def test_a_connection_that_hangs_is_given_up_for_a_new_one(
    open_records, postgres, monkeypatch
):
    records = open_records(postgres.new_database())
    pending = PendingErasures(records, "one")
    pid = await records.transact(lambda it: it.exec_driver_sql("SELECT pg_backend_pid()").scalar())
    session = psutil.Process(pid)
    session.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE_SECONDS", 0.5)
            with pytest.raises(Unavailable, match="did not answer"):
                await pending.add([ONE])
        await pending.add([TWO])
        assert TWO in await pending.all()
    finally:
        session.send_signal(signal.SIGCONT)


async def test_a_silent_server_holds_up_neither_callers_nor_the_loop_nor_the_end(open_records):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        records = open_records(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/x")
        pending = PendingErasures(records, "one")
        began, ticks = time.monotonic(), 0
        calls = asyncio.gather(*(pending.all() for _ in range(20)), return_exceptions=True)
        while not calls.done():
            await asyncio.sleep(0.05)
            ticks += 1
        await records.close()
    assert {type(each) for each in calls.result()} == {database.RecordsUnavailable}
    assert time.monotonic() - began < 3 * database.DEADLINE_SECONDS
    assert ticks > 20


async def test_a_refused_password_is_never_shown(open_records, postgres):
    url = postgres.new_database().replace(PASSWORD, "not-the-one")
    with pytest.raises(Unavailable, match="password authentication failed") as failure:
        await PendingErasures(open_records(url), "one").all()
    assert "not-the-one" not in str(failure.value)


@pytest.mark.parametrize(
    "bad",
    [
        "mysql://cag:s3cret@127.0.0.1/x",
        "host=127.0.0.1 password=s3cret",
        "postgresql://cag:s3cret%zz@127.0.0.1/x",
        "postgresql://cag:a@s3cret@127.0.0.1/x",
        "postgresql://cag:12/s3cret@127.0.0.1/x",
        "postgresql://cag:s3cret/x",
        "postgresql://cag:s3cret@127.0.0.1:99999/x",
        "postgresql://cag:s3cret@[::1/x",
        "postgresql://127.0.0.1/x?pasword=s3cret",
    ],
)
def test_a_url_that_can_never_work_is_refused_without_being_quoted(bad, tmp_path):
    with pytest.raises(CagError, match="database_url must look like") as failure:
        Records(bad, tmp_path)
    assert "s3cret" not in str(failure.value)


def test_a_missing_driver_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(CagError, match=r"pip install 'psycopg\[binary\]'"):
        Records("postgresql://127.0.0.1/x", tmp_path)
