"""A loader for each tenant: made and removed as the settings say, and kept running."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence

from cagserver.corpus.context import LoadContext, Owner
from cagserver.corpus.loader import Loader
from cagserver.corpus.planning import precedence
from cagserver.corpus.reports import TenantReload
from cagserver.corpus.syncing import MirrorFollower
from cagserver.corpus.watcher import FolderWatcher
from cagserver.errors import Unavailable

_MEND_SECONDS = 10


class Loaders:
    def __init__(self, context: LoadContext, settle_seconds: float | None) -> None:
        """Without `settle_seconds`, no folder is watched."""
        self._context, self._settle_seconds = context, settle_seconds
        self._loaders: dict[Owner, Loader] = {}
        self._followers: dict[str, MirrorFollower] = {}
        self._tasks: dict[Owner, list[asyncio.Task[None]]] = {}
        self._departures: dict[str, asyncio.Task[None]] = {}
        self._kv_owners: set[str] = set(context.state.recall("kv-owners") or ())
        context.plan.on_change = self._make_room
        context.connectors.on_change = self._note_synced
        context.eraser.add_place("mirrors", context.connectors.erase_leftovers)
        context.eraser.add_place("uploads", context.connectors.erase_uploads)

    def __iter__(self) -> Iterator[Loader]:
        return iter(list(self._loaders.values()))

    def of(self, tenant: Owner) -> Loader:
        if (loader := self._loaders.get(tenant)) is None:
            raise Unavailable("This tenant has just been removed or replaced. Try again.")
        return loader

    def follower_of(self, tenant: Owner) -> MirrorFollower:
        return self._followers[self.of(tenant).tenant.name]

    async def start(self, tenants: Iterable[Owner]) -> list[TenantReload]:
        """The first load. In the plan's order, so that none is prefilled only to give way."""
        tenants, connectors = list(tenants), self._context.connectors
        await connectors.start(tenants, self._context.progress)
        await connectors.catch_up()
        for tenant in tenants:
            self._add(tenant)
        self._context.runtime.engine.expect_owners(len(self._loaders))
        readings = await asyncio.gather(*(loader.read("start") for loader in self))
        pairs = sorted(
            zip(self, readings, strict=True),
            key=lambda pair: precedence(pair[0].tenant.name, pair[1].wish or ("retrieval", 0)),
        )
        reports = [await loader.publish(reading) for loader, reading in pairs]
        for number, (loader, _) in enumerate(pairs):  # with nothing but scans, wait for the first
            while loader.has_unread_scans and not any(each.edition for each in self):
                reports[number] = await loader.read_scans() or reports[number]
        for loader in self:
            self._keep_running(loader)
        if any(loader.edition for loader in self):  # a start with the wrong settings erases nothing
            for follower in self._followers.values():
                await follower.erase_leftovers()
        await self._erase_idle_kv()
        self._context.tasks.repeat(self._erase_idle_kv, _MEND_SECONDS, at_once=False)
        return reports

    def follow_settings(self, tenants: Sequence[Owner]) -> None:
        self._context.runtime.engine.expect_owners(len(tenants))
        for gone in self._loaders.keys() - set(tenants):
            loader = self._loaders.pop(gone)
            del self._followers[gone.name]
            loader.close()
            earlier = self._departures.get(gone.name)
            is_replaced = any(tenant.name == gone.name for tenant in tenants)
            work = self._erase_departed(loader, self._tasks.pop(gone), earlier, is_replaced)
            self._departures[gone.name] = self._context.tasks.start(work)
        for tenant in tenants:
            if tenant not in self._loaders:
                self._keep_running(self._add(tenant))
        self._context.connectors.follow(tenants)

    async def reload(
        self, tenants: Sequence[Owner], asked_at: float, *, fresh: bool, force: bool
    ) -> list[TenantReload]:
        """These, and any with new settings, side by side. Each syncs its sources first."""
        chosen = [each for each in self if each.tenant in tenants or each.has_new_settings]
        followers = [self.follower_of(loader.tenant) for loader in chosen]
        reports = await asyncio.gather(
            *(each.reload(asked_at, fresh=fresh, force=force) for each in followers)
        )
        settled = (each for each in self if each.edition and not each.edition.placement.temporary)
        await asyncio.gather(*(loader.follow_plan() for loader in settled))
        await self._erase_idle_kv()
        return reports

    async def departures(self) -> None:
        """Wait until the data of removed tenants is erased, or has been tried."""
        if self._departures:
            await asyncio.wait(self._departures.values())

    async def close(self) -> None:
        await self._context.tasks.close()
        self._context.embedding_threads.shutdown(wait=False, cancel_futures=True)

    def _add(self, tenant: Owner) -> Loader:
        loader = Loader(tenant, self._context, self._departures.get(tenant.name))
        self._loaders[tenant] = loader
        self._followers[tenant.name] = MirrorFollower(loader, self._context)
        return loader

    def _note_synced(self, tenant: str) -> None:
        if follower := self._followers.get(tenant):
            follower.note_change()

    def _keep_running(self, loader: Loader) -> None:
        tasks = self._context.tasks
        mending = tasks.repeat(loader.mend, _MEND_SECONDS, at_once=False)
        following = tasks.repeat(self.follower_of(loader.tenant).follow, 0)
        running = self._tasks[loader.tenant] = [mending, following]
        running.append(tasks.repeat(loader.read_scans, 0))
        if self._settle_seconds is not None:
            running.append(tasks.repeat(FolderWatcher(loader, self._settle_seconds).poll, 0))

    def _make_room(self, changed: str) -> None:
        for loader in self:
            if loader.tenant.name != changed:
                loader.give_way()

    async def _erase_departed(
        self,
        loader: Loader,
        tasks: list[asyncio.Task[None]],
        earlier: asyncio.Task[None] | None,
        is_replaced: bool,
    ) -> None:
        """All that can be made again. Its records follow its name."""
        name = loader.tenant.name
        if is_replaced:  # they quote a folder that the new keys must not open
            await self._context.eraser.erase(name, "recorded_answers")
        # Not cancelled at once: a thread that is reading would go on, and write after the erasure.
        await loader.ended()
        for task in tasks:
            task.cancel()
        if earlier:
            await asyncio.wait([earlier])
        await self._context.eraser.departed(name, loader.tenant.kv_owner)
        if self._departures.get(name) is asyncio.current_task():
            del self._departures[name]

    async def _erase_idle_kv(self) -> None:
        """KV on disk holds documents, and may be from a run with other tenants, keys or modes."""
        context = self._context
        unsettled = (each for each in self if each.lock.locked() or each.reader.awaits_mount)
        loading = {loader.tenant.kv_owner for loader in unsettled}
        earlier = self._kv_owners
        kept = context.runtime.residency.owners | (loading & earlier)
        if kept != earlier:
            self._kv_owners = kept
            for owner in earlier - kept:
                await context.eraser.erase("", "kv", owner)
            context.state.remember("kv-owners", sorted(kept))
