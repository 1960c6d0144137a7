"""Adds a backup to the records in one transaction, so that all of it arrives or nothing does."""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, select, union

from cagserver.errors import CagError
from cagserver.records import removals
from cagserver.records.backends import (
    DAMAGED,
    FILE_NAME,
    SqliteBackend,
    backend_for,
    cause_of,
)
from cagserver.records.backup import RESTORED_NOTE, archive
from cagserver.records.backup.copying import NOT_COPIED, copy_rows, failing_as
from cagserver.records.questions import erasing
from cagserver.records.questions.ids import time_of
from cagserver.records.questions.writing import take_turn
from cagserver.records.tables import (
    among,
    chats,
    exchanges,
    insert_missing,
    metadata,
    pending_erasures,
    purges,
    replies,
    signatures,
    uploads,
)
from cagserver.records.transactions import Transactions
from cagserver.state import State, write_private


@dataclass
class Restored:
    made_at: float
    questions: int
    uploads: list[str]
    kept_uploads: list[str]
    """Those that have changed since, and were left as they are. Both hold `tenant/name`."""
    unknown_tenants: list[str]
    """Left out."""
    damaged_file: str | None = None
    """Where the database that was there has been moved."""


def restore(
    file: Path, state: State, url: str | None, tenants: Collection[str] | None, overwrite: bool
) -> Restored:
    """Only the records of `tenants`, or with None of all. `overwrite` is for uploads."""
    if not file.is_file():
        raise CagError(f"There is no file {file}.")
    backend = backend_for(url, state.folder)
    state.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".restore-", dir=state.folder) as folder:
        manifest, staging = archive.unpack(file, Path(folder)), SqliteBackend(Path(folder))
        staged = Transactions(staging)
        with failing_as(f"Cannot restore {file}", staging):
            unknown = staged.run(partial(_keep_only, tenants=tenants))
        done = Restored(manifest.made_at, 0, [], [], unknown)
        merge = partial(_merge, server=state.server_id(bool(url)), overwrite=overwrite, done=done)
        with failing_as(f"Cannot restore to {backend.name}", backend):
            records = Transactions(backend)
            try:
                done.damaged_file = None if url else _move_if_damaged(records, state.folder)
                records.run(lambda target: staged.run(lambda source: merge(source, target)))
            finally:
                records.close()
                backend.interrupt()
    _restore_files(manifest, state, is_configured=tenants is not None)
    return done


def _keep_only(backup: Connection, tenants: Collection[str] | None) -> list[str]:
    """Returns the backup's other tenants."""
    found = set(backup.scalars(union(*(select(t.c.tenant) for t in (replies, uploads, chats)))))
    unknown = set() if tenants is None else found - set(tenants)
    if found and unknown == found:
        raise CagError(f"the settings have none of its tenants ({', '.join(sorted(found))})")
    for table in metadata.sorted_tables:
        if "tenant" in table.c and table not in (pending_erasures, purges):
            backup.execute(table.delete().where(table.c.tenant.in_(unknown)))
    return sorted(unknown)


def _merge(
    backup: Connection, target: Connection, server: str, overwrite: bool, done: Restored
) -> None:
    take_turn(target)
    _repeat_purges(backup, target)
    _renew_removals(backup, target)
    _make_way_for_answers(backup, target)
    # A server that has seen these revisions before would not notice that they are back.
    backup.execute(uploads.update().values(revision=secrets.randbits(31)))
    theirs, ours = _digests(backup), _digests(target)
    for (tenant, name), digest in sorted(theirs.items()):
        present = ours.get((tenant, name))
        if present and present != digest and not overwrite:
            done.kept_uploads.append(f"{tenant}/{name}")
        elif present != digest:
            done.uploads.append(f"{tenant}/{name}")
            target.execute(uploads.delete().filter_by(tenant=tenant, name=name))
    for table in metadata.sorted_tables:
        if table.name not in NOT_COPIED and table is not pending_erasures:
            added = copy_rows(backup, target, table)
            done.questions += added if table is replies else 0
    # The server that promised them may be gone, with its state folder.
    # Those of records were repeated above. Done later, they would take newer records too.
    pending = select(*pending_erasures.c["id", "tenant", "place", "detail"])
    elsewhere = pending_erasures.c.place.not_in(["records", "tenant_records", "recorded_answers"])
    for row in backup.execute(pending.where(elsewhere)):
        target.execute(insert_missing(target, pending_erasures), row._asdict() | {"server": server})


def _repeat_purges(backup: Connection, target: Connection) -> None:
    """On the backup's records: those that were under way when it was made, and all since."""
    for purge in {*backup.execute(purges.select()), *target.execute(purges.select())}:
        while erasing.purge(backup, purge.tenant, purge.digest_start, purge.before):
            pass
        if purge.is_removal:
            for table, column in ((uploads, uploads.c.stored_at), (chats, chats.c.saved_at)):
                earlier = table.c.tenant == purge.tenant, column < time_of(purge.before)
                backup.execute(table.delete().where(*earlier))


def _renew_removals(backup: Connection, target: Connection) -> None:
    """Each has its days anew. But where the records are still there, the database knows better:
    their tenant may have returned since."""
    for removal in removals.listed(backup):
        removals.drop(backup, removal)
        if not removals.has_records(target, removal):
            removals.add(backup, [removal._replace(erase_at=time.time() + removals.GRACE_SECONDS)])


def _make_way_for_answers(backup: Connection, target: Connection) -> None:
    """Those that were erased since come back, as their documents may. If those do not, the server
    erases them again."""
    ids = select(exchanges.c.id)
    erased = target.scalars(ids.where(exchanges.c.answer.is_(None))).all()
    saved = ids.where(among(backup, exchanges.c.id, erased), exchanges.c.answer.is_not(None))
    returning = backup.scalars(saved).all()
    for table, id in ((exchanges, exchanges.c.id), (signatures, signatures.c.exchange)):
        target.execute(table.delete().where(among(target, id, returning)))


def _digests(connection: Connection) -> dict[tuple[str, str], str]:
    rows = connection.execute(select(*uploads.c["tenant", "name", "digest"]))
    return {(tenant, name): digest for tenant, name, digest in rows}


def _move_if_damaged(records: Transactions, folder: Path) -> str | None:
    try:
        records.run(lambda connection: None)
    except Exception as error:
        if cause_of(error, SqliteBackend(folder)) != DAMAGED:
            raise
        name = f"{FILE_NAME}.damaged-{int(time.time())}"
        for file in folder.glob(f"{FILE_NAME}-journal"):
            file.rename(folder / f"{name}-journal")
        return str((folder / FILE_NAME).rename(folder / name))
    return None


def _restore_files(manifest: archive.Manifest, state: State, is_configured: bool) -> None:
    # A key that is there may have replaced one that leaked.
    if manifest.admin_key and not state.admin_key_file.exists():
        write_private(state.admin_key_file, manifest.admin_key.encode())
    if manifest.has_served_tenants and not is_configured:
        state.note_tenancy()
    state.remember(RESTORED_NOTE, time.time())
