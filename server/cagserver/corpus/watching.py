"""Notices changes to the documents and the settings, and reloads once they have come to rest.

It polls. Network shares and container mounts send no events, so polling is needed in any case,
and a pass that only reads file metadata is cheap enough to be the one mechanism.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Hashable
from pathlib import Path

from cagserver.auth.tenants import Tenant, Tenants
from cagserver.corpus.reloading import Reloader
from cagserver.documents.folders import Rested

_POLL_SECONDS = 0.25
_SHARE_OF_A_CORE = 0.03
"""Large folders are polled less often, so that they cost no more than this."""
_OVERDUE_SECONDS = 30


class Debounce:
    """Tells when something that differs from what is served has rested for long enough."""

    def __init__(self, settle: float) -> None:
        self._settle = settle
        self._seen: deque[tuple[float, Hashable]] = deque()
        self._differs_since: float | None = None

    def observe(self, now: float, snapshot: Hashable, served: Hashable) -> Rested | None:
        if snapshot == served:
            self._seen.clear()
            self._differs_since = None
            return None
        if self._differs_since is None:
            self._differs_since = now
        if not self._seen or self._seen[-1][1] != snapshot:
            self._seen.append((now, snapshot))
        # The first that is kept shows how things stood one settling time ago.
        while len(self._seen) > 1 and self._seen[1][0] <= now - self._settle:
            self._seen.popleft()
        since, earlier = self._seen[0]
        if len(self._seen) == 1:
            return Rested(snapshot) if now - since >= self._settle else None
        if now - self._differs_since >= _OVERDUE_SECONDS + self._settle:
            self._differs_since = now
            return Rested(earlier, overdue=True)
        return None


class Watcher:
    def __init__(self, tenants: Tenants, reloader: Reloader) -> None:
        self._tenants = tenants
        self._reloader = reloader
        self._settle = tenants.settings.settle_seconds
        self._debounces: dict[Tenant, Debounce] = {}
        self._config_debounce = Debounce(self._settle)
        self._config_served = _stamp(tenants.settings.config)

    async def poll(self) -> None:
        folders = {tenant: self._tenants.folders(tenant) for tenant in self._tenants}

        def look() -> tuple[dict[Tenant, Hashable], Hashable, float]:
            began = time.thread_time()
            snapshots = {tenant: each.snapshot() for tenant, each in folders.items()}
            return snapshots, _stamp(self._tenants.settings.config), time.thread_time() - began

        snapshots, config, cost = await asyncio.to_thread(look)
        now = time.monotonic()
        self._debounces = {t: self._debounces.get(t) or Debounce(self._settle) for t in snapshots}
        rested = {
            tenant: found
            for tenant, snapshot in snapshots.items()
            if (found := self._debounces[tenant].observe(now, snapshot, tenant.seen))
        }
        reread = self._config_debounce.observe(now, config, self._config_served) == Rested(config)
        if reread:
            self._config_served = config
        if rested or reread:
            await self._reloader.reload(reread_settings=reread, rested=rested)
        await asyncio.sleep(max(_POLL_SECONDS, cost / _SHARE_OF_A_CORE))


def _stamp(path: Path | None) -> Hashable:
    with contextlib.suppress(OSError):
        if path:
            stat = path.stat()
            return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None
