"""Loads what the connectors bring for one tenant, and erases what that replaces."""

import asyncio

from cagserver.corpus.context import LoadContext
from cagserver.corpus.loader import Loader
from cagserver.corpus.reports import Cause, TenantReload

_PATIENCE_SECONDS = 2
"""After this, a reload lets its other changes go live without a slow source."""
LONGEST_WAIT_SECONDS = 300
"""After this, it returns and says so. The sync goes on."""


class MirrorFollower:
    def __init__(self, loader: Loader, context: LoadContext) -> None:
        self._loader, self._context, self._name = loader, context, loader.tenant.name
        self._has_changed = asyncio.Event()
        self._turn = asyncio.Lock()
        self._prefilled_tokens = 0

    def note_change(self) -> None:
        self._has_changed.set()

    async def follow(self) -> None:
        await self._has_changed.wait()
        await self.catch_up()

    async def catch_up(self) -> None:
        """Returns once all that the mirrors now hold is live, or has failed to load."""
        async with self._turn:
            if self._has_changed.is_set():
                report = await self._load("sync", with_grace=True)
                self._prefilled_tokens += report.prefilled_tokens
            await self.erase_leftovers()

    async def reload(self, asked_at: float, *, fresh: bool, force: bool) -> TenantReload:
        """The report also covers what went live while the last source was still syncing."""
        loader, connectors = self._loader, self._context.connectors
        before, earlier, prefilled = loader.corpus, loader.history.latest, self._prefilled_tokens
        if syncs := connectors.sync(self._name, asked_at, force=force):
            _, slow = await asyncio.wait(syncs, timeout=_PATIENCE_SECONDS)
            if slow:
                self.note_change()
                await asyncio.wait(slow, timeout=LONGEST_WAIT_SECONDS)
        async with self._turn:
            report = await self._load("reload", fresh=fresh)
        report.compare(before, loader.corpus, loader.edition)
        report.earlier_change = earlier
        report.prefilled_tokens += self._prefilled_tokens - prefilled
        statuses = connectors.statuses(self._name)
        report.sync_errors = [each.failure for each in statuses if each.failure]
        if not all(sync.done() for sync in syncs):
            report.sync_errors += [each.delay for each in statuses if each.delay]
        await self.erase_leftovers()
        return report

    async def erase_leftovers(self) -> None:
        if self._context.connectors.has_leftovers(self._name):
            await self._context.eraser.erase(self._name, "mirrors")

    async def _load(
        self, cause: Cause, *, fresh: bool = False, with_grace: bool = False
    ) -> TenantReload:
        self._has_changed.clear()
        return await self._loader.load(cause, fresh=fresh, with_grace=with_grace)
