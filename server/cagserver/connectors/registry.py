"""Every tenant's mirrors: made and retired as the settings say, and kept in step."""

import asyncio
import contextlib
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Protocol

from cagserver.connectors.draft import SyncJob, jobs_of
from cagserver.connectors.syncer import Syncer, SyncStatus, from_remote
from cagserver.connectors.uploads import UploadsConnector, poll
from cagserver.documents.folders import Folders, locations_in
from cagserver.documents.selection import UPLOADS
from cagserver.errors import CagError
from cagserver.records.uploads import Uploads
from cagserver.settings import Settings, TenantOptions
from cagserver.state import State, erase_folder
from cagserver.tasks.background import BackgroundTasks
from cagserver.tasks.progress import Progress

FIRST_COPY_SECONDS = 20
"""How long a start waits for a source that it has no copy of, when it could serve without."""
NEWER_COPY_SECONDS = 3
"""How long it waits for the others. Both run on while the model loads."""
_TICK_SECONDS = 0.25
_SHARED_UPLOADS_SECONDS = 2
_OWN_UPLOADS_SECONDS = 30
"""No other server writes to SQLite, so this only follows up on a fault or a restored backup."""


class Subscriber(Protocol):
    """A tenant."""

    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> TenantOptions: ...

    @property
    def folders(self) -> Folders: ...


class Connectors:
    def __init__(self, settings: Settings, state: State, uploads: Uploads) -> None:
        self.uploads = uploads
        self.on_change: Callable[[str], None] = lambda tenant: None
        """Told when a tenant has something new to read."""
        self._settings, self._state = settings, state
        self._tenants: dict[str, Subscriber] = {}
        self._syncers: dict[str, dict[Path, Syncer]] = {}
        self._locks: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.upload_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By tenant. A change to its uploads goes live, or is taken back, before the next."""
        self._trials: set[Path] = set()
        self._first_syncs: dict[asyncio.Task[None], Syncer] = {}
        self._first_look: asyncio.Task[None] | None = None
        self._started = 0.0
        self._tasks = BackgroundTasks()

    async def start(self, tenants: Iterable[Subscriber], progress: Progress) -> None:
        """Returns when there is something to serve. Raises if a failed sync is why there is not."""
        if self._first_look:
            self._first_syncs |= self.follow(tenants)  # the settings may have changed since
            return
        self._started, self._first_syncs = time.monotonic(), self.follow(tenants)
        self._first_look = self._tasks.start(self.poll_uploads())
        self._tasks.repeat(self._sync_what_is_due, _TICK_SECONDS, at_once=False)
        pause = _SHARED_UPLOADS_SECONDS if self._settings.database_url else _OWN_UPLOADS_SECONDS
        self._tasks.repeat(self.poll_uploads, pause, at_once=False)
        new = {task: each for task, each in self._first_syncs.items() if not each.has_copy}
        pending = {*new, self._first_look}
        label = f"Syncing {', '.join(each.status.source for each in new.values())}"[:200]
        with progress.step(label) if new else contextlib.nullcontext():
            await _wait(new, NEWER_COPY_SECONDS)  # the engine is sized for what is there by then
            while not await asyncio.to_thread(self._have_files):
                if not pending:
                    if failures := [f for each in new.values() if (f := each.status.failure)]:
                        raise CagError(failures[0])
                    return
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    async def catch_up(self) -> None:
        """Gives the syncs of the start a moment, so that the first corpus is seldom outdated."""
        await _wait(self._first_syncs, self._started + NEWER_COPY_SECONDS - time.monotonic())
        new = [task for task, each in self._first_syncs.items() if not each.has_copy]
        left = self._started + FIRST_COPY_SECONDS - time.monotonic()
        await _wait(filter(None, [*new, self._first_look]), left)

    def follow(self, tenants: Iterable[Subscriber]) -> dict[asyncio.Task[None], Syncer]:
        """Returns the syncs that this has begun, of the entries that are new or read otherwise."""
        before, begun = self._syncers, {}
        self._tenants = {tenant.name: tenant for tenant in tenants}
        self._syncers = {name: {} for name in self._tenants}
        for name, tenant in self._tenants.items():
            for job in jobs_of(tenant.folders.selection, self._settings):
                syncer = before.get(name, {}).get(job.mirror.home)
                if syncer and syncer.job == job:
                    del before[name][job.mirror.home]
                else:
                    syncer = self._new_syncer(name, job)
                    if job.mirror.remote:
                        begun[syncer.sync(time.monotonic())] = syncer
                self._syncers[name][job.mirror.home] = syncer
        for name, retired in before.items():
            for syncer in retired.values():
                self._tasks.start(syncer.close())
            if retired.keys() - self._syncers.get(name, {}).keys():
                self.on_change(name)
        if self._first_look and self._tenants.keys() - before.keys():
            self._tasks.start(self.poll_uploads())  # a tenant that returns has its uploads again
        return begun

    def sync(self, tenant: str, asked_at: float, *, force: bool) -> list[asyncio.Task[None]]:
        """Begins a sync of all that the tenant has."""
        syncs = [syncer.sync(asked_at, force=force) for syncer in self._remotes(tenant)]
        return [*syncs, self._tasks.start(self.poll_uploads(tenant))]

    async def sync_uploads(self, tenant: str) -> bool:
        """Whether the mirror now has all that was stored before the call."""
        while tenant in self._tenants:
            syncer = self._uploads_of(tenant)
            await asyncio.wait([syncer.sync(time.monotonic())])
            if not syncer.is_closed:  # as new settings would have it, in mid-sync
                return syncer.status.error is None
        return False

    def statuses(self, tenant: str) -> list[SyncStatus]:
        """Uploads are left out until there are some."""
        return [
            each.status_now
            for each in self._syncers.get(tenant, {}).values()
            if each.job.mirror.remote or each.has_copy or each.status.error
        ]

    @contextlib.asynccontextmanager
    async def trial_folder(self, tenant: str) -> AsyncIterator[Path]:
        """For one upload, to be read before it is stored."""
        folder = self._state.mirrors_folder(tenant) / f"trial-{secrets.token_hex(8)}"
        self._trials.add(folder)
        try:
            yield folder
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            self._trials.discard(folder)

    def has_leftovers(self, tenant: str) -> bool:
        return bool(self._outdated(tenant) or self._unused(tenant))

    async def erase_leftovers(self, tenant: str, _: str) -> None:
        """The mirrors of entries that were removed, and earlier states of the others."""
        async with self._locks[self._state.mirrors_folder(tenant)]:
            for folder in self._outdated(tenant):
                await asyncio.to_thread(erase_folder, folder)
            for home in self._unused(tenant):
                async with self._locks[home]:
                    if home not in self._syncers.get(tenant, {}):
                        await asyncio.to_thread(erase_folder, home)
        if tenant not in self._tenants:
            with contextlib.suppress(OSError):  # the eraser sees to a folder that holds more
                self._state.mirrors_folder(tenant).rmdir()
                self._state.tenant_folder(tenant).rmdir()

    async def erase_uploads(self, tenant: str, _: str) -> None:
        """A departed tenant's copy of them, which a new one of its name must not start from."""
        home = self._uploads_home(tenant)
        if home.exists() and not await self.sync_uploads(tenant):
            async with self._locks[home]:
                await asyncio.to_thread(erase_folder, home)
            self.on_change(tenant)

    async def close(self) -> None:
        self._tenants = {}
        await self._tasks.close()
        syncers = (each for own in self._syncers.values() for each in own.values())
        await asyncio.gather(*(syncer.close() for syncer in syncers))

    def _new_syncer(self, tenant: str, job: SyncJob) -> Syncer:
        connector = from_remote if job.mirror.remote else UploadsConnector(self.uploads, tenant)
        lock = self._locks[job.mirror.home]
        return Syncer(job, connector, lock, self._state, lambda: self.on_change(tenant))

    async def _sync_what_is_due(self) -> None:
        for name, tenant in self._tenants.items():
            for syncer in self._remotes(name):
                syncer.sync_if_due(tenant.settings.sync_seconds)

    async def poll_uploads(self, only: str | None = None) -> None:
        names = [name for name in self._tenants if only in (None, name)]
        await poll(self.uploads, {name: self._uploads_of(name) for name in names})

    def _remotes(self, tenant: str) -> list[Syncer]:
        return [each for each in self._syncers.get(tenant, {}).values() if each.job.mirror.remote]

    def _uploads_of(self, tenant: str) -> Syncer:
        return self._syncers[tenant][self._uploads_home(tenant)]

    def _uploads_home(self, tenant: str) -> Path:
        return self._state.mirrors_folder(tenant) / UPLOADS

    def _have_files(self) -> bool:
        return any(locations_in(each.folders.snapshot()) for each in self._tenants.values())

    def _outdated(self, tenant: str) -> list[Path]:
        return [old for each in self._syncers.get(tenant, {}).values() for old in each.leftovers()]

    def _unused(self, tenant: str) -> list[Path]:
        homes = self._state.mirrors_folder(tenant).glob("*")
        unused = (home for home in homes if home not in self._syncers.get(tenant, {}))
        return [home for home in unused if home not in self._trials]


async def _wait(tasks: Iterable[asyncio.Task[None]], seconds: float) -> None:
    if (waiting := list(tasks)) and seconds > 0:
        await asyncio.wait(waiting, timeout=seconds)
